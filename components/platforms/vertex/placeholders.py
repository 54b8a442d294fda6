"""Placeholders that only Vertex resolves. Google's components keep their constants in a private module."""

PROJECT = "{{$.pipeline_google_cloud_project_id}}"
REGION = "{{$.pipeline_google_cloud_location}}"
SERVICE_ACCOUNT = "{{$.pipeline_service_account}}"
PERSISTENT_RESOURCE = "{{$.pipeline_persistent_resource_id}}"
# Only the first release's templates hold these: none of Google's components does, so Vertex may not resolve them.
NETWORK = "{{$.pipeline_network}}"
ENCRYPTION_KEY = "{{$.pipeline_encryption_key_name}}"
