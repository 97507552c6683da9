#!/usr/bin/env bash
# lan.sh COMMAND...  Cargo's runner for the cluster test: runs it in namespaces and cgroups of its
# own, with no uplink and a read-only root, and removes the cgroups afterwards.
set -euo pipefail
shopt -s extglob inherit_errexit
# shellcheck source=tests/cluster/fence.sh
. "$(dirname "$0")/fence.sh"

if [ $$ = 1 ]; then
    mount_kernel_files ""
    mount -o remount,bind,ro /
    if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
        mkdir /sys/fs/cgroup/lan
        echo $$ >/sys/fs/cgroup/lan/cgroup.procs
        for name in $(</sys/fs/cgroup/cgroup.controllers); do echo "+$name" >/sys/fs/cgroup/cgroup.subtree_control; done
    fi
    # Not `exec`: the first process of a namespace must outlive and reap the others.
    "$@"
    exit
fi

[ "$(id -u)" = 0 ] || refuse "that takes root; use sudo -E"
HIERARCHIES="$(find_hierarchies)"
export HIERARCHIES
[ -n "$HIERARCHIES" ] || refuse "no cgroup hierarchy is mounted under /sys/fs/cgroup"
unshare --net --mount --pid --uts --ipc --cgroup --fork true || refuse "this process may not make namespaces"
parents="$(parent_cgroups)"

remove_cgroups() {
    local parent
    while read -r parent; do
        # The kernel takes a moment to clear out the processes.
        for _ in {1..50}; do
            [ -d "$parent/$cgroup" ] || continue 2
            find "$parent/$cgroup" -depth -type d -delete 2>/dev/null || sleep 0.2
        done
        echo "warning: could not remove the cgroup $parent/$cgroup" >&2
    done <<<"$parents"
}
cgroup="edge-kube-proxy-lab.$$"
trap remove_cgroups EXIT
fence_in "$cgroup" "$parents" --net "$0" "$@" &
trap 'kill -KILL $! 2>/dev/null' INT TERM
wait $!
