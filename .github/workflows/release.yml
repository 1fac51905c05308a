# A tag such as v0.2.0 publishes its wheel on PyPI, which must trust this workflow.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-latest
    # Its glibc is the oldest that torch's own wheel takes.
    container: quay.io/pypa/manylinux_2_28_x86_64
    env:
      PYTHON: /opt/python/cp311-cp311/bin/python
    steps:
      - uses: actions/checkout@v5
      - uses: dtolnay/rust-toolchain@1.95
      - name: Build
        run: scripts/wheel
      - name: Check the version, and the wheel in a fresh environment
        run: |
          "$PYTHON" -m venv /tmp/fresh
          /tmp/fresh/bin/pip install --no-cache-dir dist/*.whl
          cd /tmp
          test "$(fresh/bin/arc-train --version)" = "arc-train ${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl

  publish:
    needs: wheel
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
