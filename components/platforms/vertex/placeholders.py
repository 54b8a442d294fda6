"""Placeholders that only Vertex resolves. Google's components keep their constants in a private module."""

PROJECT = "{{$.pipeline_google_cloud_project_id}}"
REGION = "{{$.pipeline_google_cloud_location}}"
SERVICE_ACCOUNT = "{{$.pipeline_service_account}}"
# Only the first release's templates hold these two.
NETWORK = "{{$.pipeline_network}}"
ENCRYPTION_KEY = "{{$.pipeline_encryption_key_name}}"
PERSISTENT_RESOURCE = "{{$.pipeline_persistent_resource_id}}"
# Kept out of the templates: none of Google's components uses these, so Vertex may not resolve them.
NETWORK = "{{$.pipeline_network}}"
ENCRYPTION_KEY = "{{$.pipeline_encryption_key_name}}"
