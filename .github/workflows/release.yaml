# Publishes a release when its tag is pushed. tools/release has the steps, and CONTRIBUTING.md says how to make one.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY_HOST }}/${{ github.repository }}

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: tools/release "$GITHUB_REF_NAME" "$REGISTRY" wheels chart notes
      - name: Train with the wheel
        run: |
          pip install dist/virtualflow-[0-9]*.whl
          cd "$RUNNER_TEMP" && virtualflow doctor
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  test:
    needs: build
    uses: ./.github/workflows/test.yaml

  images:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        image: [operator, trainer, trainer-cuda, trainer-torch]
    steps:
      - uses: actions/checkout@v5
      - run: docker login "${REGISTRY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
        env:
          TOKEN: ${{ github.token }}
      - run: tools/release "$GITHUB_REF_NAME" "$REGISTRY" image:${{ matrix.image }}

  # The chart comes last, so that it never names an image which is not there.
  publish:
    needs: images
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - run: helm registry login "${REGISTRY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
      - run: tools/release "$GITHUB_REF_NAME" "$REGISTRY" push-chart
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file dist/CHANGELOG.md dist/*.whl dist/*.tgz
