name: CI

on:
  push:
    branches: ["**"]  # release.yml tests a tag
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    uses: ./.github/workflows/run-tests.yml
    with:
      command: .ci/run
