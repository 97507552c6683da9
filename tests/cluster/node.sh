#!/usr/bin/env bash
# node.sh NAME BACKEND PARTS KUBERNETES  Boots a node in the caller's network namespace, which the
# lab has made for it. PARTS is what parts.sh printed, and KUBERNETES the folder of kubelet.
# The node's disk is a folder in the lab's tmpfs, and outlasts a reboot.
set -euo pipefail
shopt -s extglob inherit_errexit
here="$(dirname "$(readlink -f "$0")")"
# shellcheck source=tests/cluster/fence.sh
. "$here/fence.sh"
[ -n "${HIERARCHIES:-}" ] || refuse "it was not started by lan.sh"

if [ $$ != 1 ]; then
    parents="$(parent_cgroups)"
    fence_in "$1.$$" "$parents" --propagation=private "$0" "$@"
fi

disk="/run/lab/$1" root="/run/lab/$1/root"
if [ ! -e "$disk/var" ]; then
    mkdir -p "$disk"/{root,var/log,etc,etc.work,usr/local/{bin,sbin},usr/local.work}
    ln -s /run "$disk/var/run"
    cp -r "$here/etc/." "$disk/etc"
    echo 'root:x:0:0::/:/bin/sh' >"$disk/etc/passwd"
    echo "127.0.0.1 localhost $1" >"$disk/etc/hosts"
    echo "$1" >"$disk/etc/hostname"
    tr -d - </proc/sys/kernel/random/uuid >"$disk/etc/machine-id"
    install "$here/fenced-runc.sh" "$disk/usr/local/sbin/fenced-runc"
    ln -s /usr/bin/env "$disk/usr/local/bin/sudo"
    ln -s /opt/kubernetes/"${4##*/}"/kube{let,ctl,adm} "$disk/usr/local/bin"
    for tool in ip{,6}tables{,-save,-restore}; do ln -s "/usr/sbin/xtables-$2-multi" "$disk/usr/local/sbin/$tool"; done
fi

mount --bind -o ro "$3/root" "$root"
for dir in etc usr/local; do
    mount -t overlay -o "lowerdir=$root/$dir,upperdir=$disk/$dir,workdir=$disk/$dir.work" overlay "$root/$dir"
done
mount --bind "$disk/var" "$root/var"
for dir in run tmp dev opt; do mount -t tmpfs -o mode=755 "$dir" "$root/$dir"; done
mkdir "$root"/opt/{kubernetes,parts,checkout,lab} "$root"/dev/{pts,shm}
mount --bind -o ro "${4%/*}" "$root/opt/kubernetes"
mount --bind -o ro "$3" "$root/opt/parts"
mount --bind -o ro "$here/../.." "$root/opt/checkout"
mount --bind -o ro /run/lab "$root/opt/lab"
# A privileged pod gets every device that is here.
cp -a /dev/{null,zero,full,random,urandom,tty} "$root/dev"
mount -t devpts -o newinstance,ptmxmode=666 devpts "$root/dev/pts"
ln -s pts/ptmx "$root/dev/ptmx"
ln -s null "$root/dev/kmsg"

mount_kernel_files "$root"
# kubelet insists on the first six. The last is what makes this a new boot.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000 \
    "kernel/random/boot_id=$(</proc/sys/kernel/random/uuid)"; do
    file="$(mktemp -p "$root/run")"
    echo "${setting#*=}" >"$file"
    chmod 644 "$file"
    [ ! -e "$root/proc/sys/${setting%=*}" ] || mount --bind "$file" "$root/proc/sys/${setting%=*}"
done

cd "$root"
pivot_root . mnt
hash -r
umount --lazy /mnt
mount --make-rshared /
# Only the lab's units and the proxy's are in reach, so none of Debian's runs.
exec env -i container=lab SYSTEMD_GENERATOR_PATH=/nowhere \
    SYSTEMD_UNIT_PATH=/etc/systemd/system:/usr/local/lib/systemd/system \
    /lib/systemd/systemd --unit=multi-user.target --log-target=console
