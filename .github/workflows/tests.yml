name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      environments: ${{ steps.list.outputs.environments }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        run: |
          pipx install tox
          echo "environments=$(tox list -d --no-desc | jq -Rsc 'split("\n")[:-1]')" >> "$GITHUB_OUTPUT"

  tox:
    needs: list
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        environment: ${{ fromJSON(needs.list.outputs.environments) }}
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.12
            3.13
            3.14
            3.11
      - run: pip install tox && tox -e ${{ matrix.environment }}

  nightly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install tox && tox -e nightly -x testenv:nightly.base_python=python3.13
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/nightly/cpu
