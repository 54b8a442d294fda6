"""Open-source Kubeflow: the steps are pods, and training is a Kubernetes Job."""
