#!/usr/bin/env bash
# contain.sh COMMAND...  Cargo's runner for tests and examples: starts them in an empty network
# namespace, so that nothing they do can reach this machine's firewall or its uplink.
set -euo pipefail
as_root=()
[ "$(id -u)" = 0 ] || as_root=(--user --map-root-user)
if ! unshare "${as_root[@]}" --net --mount true 2>/dev/null; then
    echo "error: this needs root or unprivileged user namespaces, and has neither." >&2
    echo "Run make with 'sudo -E env \"PATH=\$PATH\"', which keeps cargo in sight," >&2
    echo "or allow them: sysctl kernel.unprivileged_userns_clone=1" >&2
    echo "(on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0)." >&2
    exit 1
fi
exec unshare "${as_root[@]}" --net --mount "$@"
