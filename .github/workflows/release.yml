name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      version: ${{ steps.check.outputs.version }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Check the tag against the version
        id: check
        run: |
          version=$(python3 -c 'import gpu_core; print(gpu_core.VERSION)')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but the source has version $version"
            exit 1
          fi
          echo "version=$version" >> "$GITHUB_OUTPUT"

  ci:
    needs: version
    uses: ./.github/workflows/run-tests.yml
    with:
      command: .ci/run

  image-and-chart:
    needs: [version, ci]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    env:
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: docker/setup-qemu-action@v4
        with:
          platforms: arm64
      - uses: docker/setup-buildx-action@v4
      - name: Name the image
        run: echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/gpu-dra-driver" >> "$GITHUB_ENV"
      - name: Sign in to its registry
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
      - name: Package the chart, with that image as its default
        run: |
          sed -i "s|^  repository: gpu-dra-driver$|  repository: $IMAGE|" deploy/helm/gpu-dra-driver/values.yaml
          cp LICENSE deploy/helm/gpu-dra-driver
          helm package deploy/helm/gpu-dra-driver --destination dist
          helm show values "dist/gpu-dra-driver-$VERSION.tgz" | grep -F "repository: $IMAGE"
      - name: Publish the image
        run: |
          docker buildx build --platform linux/amd64,linux/arm64 --tag "$IMAGE:$VERSION" --push \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --label "org.opencontainers.image.version=$VERSION" \
            --label org.opencontainers.image.licenses=Apache-2.0 .
      - name: Publish the chart
        run: helm push "dist/gpu-dra-driver-$VERSION.tgz" "oci://${IMAGE%/*}/charts"

  wheels:
    needs: [version, image-and-chart]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    env:
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Build the wheels
        run: |
          python3 -m venv "$RUNNER_TEMP/build"
          "$RUNNER_TEMP/build/bin/pip" wheel --no-deps --wheel-dir dist . ./kubectl-plugins
      - name: Publish them in a release, with its part of the changelog
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          awk -v title="## $VERSION" '/^## / { inside = ($0 == title); next } inside' CHANGELOG.md > "$RUNNER_TEMP/notes.md"
          gh release create "$GITHUB_REF_NAME" dist/*.whl --verify-tag --title "$VERSION" --notes-file "$RUNNER_TEMP/notes.md"
