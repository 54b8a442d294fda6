#!/bin/sh
# Compiles the pipeline to dist/pipeline.yaml. Takes the options of `shardline compile`.
set -eu
checkout=$(cd "$(dirname "$0")" && pwd)
if [ ! -x "$checkout/.venv/bin/shardline" ]; then
    command -v shardline >/dev/null && exec shardline compile "$@"
    make -C "$checkout" install >&2
fi
exec "$checkout/.venv/bin/shardline" compile "$@"
