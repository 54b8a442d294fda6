"""What the commands do. Each function imports its work when it is called, so that `import shardline` is quick."""
