# shellcheck shell=bash
# Sourced by lan.sh and node.sh. Left alone, kubelet and systemd change sysctls and cgroups of the
# whole machine. Any step here that fails ends the script before they start.

CONTROLLERS="cpu memory pids"

refuse() { echo "error: the cluster cannot be fenced in here, because $*" >&2; exit 1; }

# Each cgroup hierarchy as a line of mount point, type and options, as the machine has them.
find_hierarchies() {
    awk '$3 ~ /^cgroup2?$/ && $2 ~ "^/sys/fs/cgroup" && !seen[$2]++ {print $2, $3, $4}' /proc/self/mounts
}

has_controllers() {
    local name
    for name in $CONTROLLERS; do grep -qw "$name" "$1/cgroup.subtree_control" || return 1; done
}

# Prints the cgroup, in each hierarchy, below which this process may make a child.
parent_cgroups() {
    local point type options controllers path
    while read -r point type options; do
        while IFS=: read -r _ controllers path; do
            if [ "$type" = cgroup2 ]; then [ -z "$controllers" ]; else
                [[ -n $controllers && ,$options, = *,${controllers%%,*},* ]]
            fi || continue
            path="$point${path%/}"
            # In version 2, only a cgroup without processes can pass controllers on.
            while [ "$point" = /sys/fs/cgroup ] && ! has_controllers "$path"; do
                [ "$path" != "$point" ] || refuse "no cgroup above this process passes on: $CONTROLLERS"
                path="${path%/*}"
            done
            echo "$path"
        done </proc/self/cgroup
    done <<<"$HIERARCHIES"
}

# fence_in NAME PARENTS OPTION COMMAND...  Replaces this process with one that waits for COMMAND,
# which is the first process of new namespaces, in a new cgroup under each line of PARENTS. The
# waiting one stays outside, since in version 2 it would keep that cgroup from passing controllers on.
fence_in() {
    local parent file children=""
    while read -r parent; do
        mkdir "$parent/$1" || refuse "no cgroup can be made in $parent"
        for file in cpuset.cpus cpuset.mems; do
            [[ ! -e $parent/tasks || ! -e $parent/$file ]] || cat "$parent/$file" >"$parent/$1/$file"
        done
        children+="$parent/$1"$'\n'
    done <<<"$2"
    # shellcheck disable=SC2016
    exec unshare "$3" --mount --pid --uts --ipc --fork --kill-child bash -ec '
        while read -r child; do echo $$ >"$child/cgroup.procs"; done <<<"$0"
        exec unshare --cgroup "$@"' "${children%$'\n'}" "${@:4}"
}

read_only() { mount --bind "$1" "$1" && mount -o remount,bind,ro "$1"; }

# mount_kernel_files ROOT  Gives it a /proc and a /sys that reach nothing beyond these namespaces.
mount_kernel_files() {
    local point type options name path
    mount -t proc proc "$1/proc"
    for path in sysrq-trigger sys/{kernel,vm,fs,net/netfilter/nf_conntrack_max}; do
        [ ! -e "$1/proc/$path" ] || read_only "$1/proc/$path"
    done
    mount -t sysfs -o ro sysfs "$1/sys"
    [[ $HIERARCHIES = "/sys/fs/cgroup "* ]] || mount -t tmpfs -o mode=755 cgroups "$1/sys/fs/cgroup"
    while read -r point type options; do
        mkdir -p "$1$point"
        [ "$type" = cgroup ] || options=rw
        mount -t "$type" -o "${options//,release_agent=*([^,])/}" cgroup "$1$point"
        for name in $(basename "$point" | tr , ' '); do
            [[ $type = cgroup2 || -e $1/sys/fs/cgroup/$name ]] || ln -s "${point##*/}" "$1/sys/fs/cgroup/$name"
        done
    done <<<"$HIERARCHIES"
}
