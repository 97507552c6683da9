#!/bin/sh
# containerd runs this in the place of runc. A privileged pod would get a fresh, writable /proc and
# /sys, so each container's are made read-only before its entry point runs.
set -eu
previous=
for argument in "$@"; do
    if [ "$previous" = --bundle ]; then
        jq '.linux.readonlyPaths += ["/proc/sysrq-trigger", "/proc/sys/kernel", "/proc/sys/vm", "/proc/sys/fs",
                "/proc/sys/net/netfilter/nf_conntrack_max"]
            | (.mounts[] | select(.type == "sysfs" or .type == "cgroup") | .options) |= . - ["rw"] + ["ro"]' \
            "$argument/config.json" >"$argument/fenced.json"
        mv "$argument/fenced.json" "$argument/config.json"
    fi
    previous="$argument"
done
exec runc "$@"
