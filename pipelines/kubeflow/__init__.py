"""Publishing, submitting and scheduling on open-source Kubeflow Pipelines."""
