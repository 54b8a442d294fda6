# Publishes the template whenever a tag such as v1.2.0 is pushed. Copy it to .github/workflows/.
#
# It expects a committed shardline.toml, and two repository variables:
#   WORKLOAD_IDENTITY_PROVIDER  projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/PROVIDER
#   PUBLISHER                   a service account that this repository may impersonate;
#                               `shardline init --member ACCOUNT` prints its roles
name: Publish the template

on:
  push:
    tags: ["v*"]

concurrency: publish-template

permissions:
  contents: read
  id-token: write # signs in to Google Cloud without a stored key

jobs:
  publish:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install .
      - uses: google-github-actions/auth@v2
        with:
          workload_identity_provider: ${{ vars.WORKLOAD_IDENTITY_PROVIDER }}
          service_account: ${{ vars.PUBLISHER }}
      - run: shardline publish --tag "$GITHUB_REF_NAME" --tag latest | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash # with pipefail
      # Schedules stay on the template that they were applied with. To move one along:
      # - run: shardline schedule apply gs://BUCKET/images --cron "0 2 * * 1" --template "$GITHUB_REF_NAME"
