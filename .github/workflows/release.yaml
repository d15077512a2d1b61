# Builds a release from a tag such as v0.1.0, and publishes it. See docs/releasing.md.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  # Nothing is pushed to a registry unless the tag is right and the packages install.
  check:
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - run: .ci/release check "$GITHUB_REF_NAME"
      # The container's user does not own the checkout, and git would refuse to clone it.
      - run: git config --global --add safe.directory '*'
      - run: tests/releases/install --debug

  binary:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # The binary must not need a newer glibc than the images have.
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: .ci/release binary
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.runner }}
          path: target/dist/*.tar.gz

  images:
    needs: [check, binary]
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    env:
      TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: binary-${{ matrix.runner }}
          path: target/dist
      - name: Build, start and push the images
        run: |
          repository=ghcr.io/${GITHUB_REPOSITORY,,}
          .ci/release images "$repository"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          for suffix in "" -cuda; do
            image=$repository:${GITHUB_REF_NAME#v}$suffix-$(uname -m)
            docker run --rm "$image" --version
            docker push "$image"
          done

  publish:
    needs: images
    runs-on: ubuntu-24.04
    permissions: {contents: write, packages: write}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v4
        with: {pattern: "binary-*", merge-multiple: true, path: target/dist}
      - name: Join each image's architectures under one tag
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for suffix in "" -cuda; do
            image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}$suffix
            docker buildx imagetools create --tag "$image" "$image-x86_64" "$image-aarch64"
          done
      - name: Push the chart
        run: |
          .ci/release chart "ghcr.io/${GITHUB_REPOSITORY,,}"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push target/dist/baton-*.tgz "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
      - run: .ci/release python
      - name: Make the GitHub release
        working-directory: target/dist
        run: |
          sha256sum baton* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*
