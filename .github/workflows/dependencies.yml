name: Dependencies

# These sessions follow the index, so they can fail without a commit.
on:
  schedule:
    - cron: "0 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  session:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: [lowest, newest, engines, peers]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one runs nox.
          python-version: |
            3.10
            3.14
            3.11
      - run: .ci/run --sessions ${{ matrix.session }}
