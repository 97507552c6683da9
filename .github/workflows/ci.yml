# All logic is in the Makefile. This file has never been run.
name: ci
on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # The runner has Docker, so the static binaries are built with cross.
        target: [test, test-full, test-dist, deny]
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds earlier releases.
          fetch-depth: 0
      - run: rustup default 1.95.0
      - name: Allow the lab's namespaces
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          sudo modprobe -a br_netfilter iptable_nat ip6table_nat nft_compat nf_conntrack_netlink
      - if: matrix.target != 'test-full'
        run: make ${{ matrix.target }}
      - if: matrix.target == 'test-full'
        name: make test-full, whose cluster with kubelets needs root
        run: sudo -E env "PATH=$PATH" make test-full
      - if: matrix.target == 'test-dist'
        run: make image
      - if: matrix.target == 'test-dist'
        uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: make
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      # The image is always attached to the release. With the variable IMAGE it is pushed there too.
      - if: vars.IMAGE != ''
        run: echo "$PASSWORD" | skopeo login --username "$USERNAME" --password-stdin "${IMAGE%%/*}"
        env:
          IMAGE: ${{ vars.IMAGE }}
          USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
      - run: make release TAG="$GITHUB_REF_NAME"
        env:
          IMAGE: ${{ vars.IMAGE }}
          GH_TOKEN: ${{ github.token }}
