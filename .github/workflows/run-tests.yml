# The machine on which the other workflows run tests.
name: Run tests

on:
  workflow_call:
    inputs:
      command:
        type: string
        required: true

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    # A real kubelet needs root on Debian, with the right to make namespaces and cgroups.
    container:
      image: docker.io/library/python:3.11-bookworm
      options: --privileged --cgroupns=host --init
      # The sandboxes are made here, and containerd cannot put its overlays on the container's own.
      volumes: [/tmp]
    env:
      XDG_CACHE_HOME: /var/cache/ci
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # the upgrade test builds earlier releases from the history
          persist-credentials: false
      - name: Let root read the runner's clone
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false  # the programs that Go builds are cached below
      - uses: actions/cache@v5
        with:
          path: |
            /var/cache/ci/uv
            /var/cache/ci/gpu-sandbox/*
            !/var/cache/ci/gpu-sandbox/driver-image-*
          key: programs-${{ hashFiles('Makefile', 'requirements/*.txt', 'gpu_sandbox/*.py', 'tests/**/programs.py', 'tests/support/nvidia.py') }}
          restore-keys: programs-
      - name: Run the tests
        env:
          COMMAND: ${{ inputs.command }}
        run: sh -c "$COMMAND"
