#!/bin/busybox sh
# shellcheck shell=sh
# The VM's first process. The kernel passes `board` in from its command line.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/busybox
/bin/busybox mkdir /busybox
/bin/busybox --install -s /busybox
ln -sf dash /bin/sh
ln -s /busybox/tar /busybox/diff /busybox/sed /busybox/grep /bin/ 2>/dev/null
# dpkg insists on one, and our package has no library for it.
ln -s /bin/true /sbin/ldconfig
[ -e /sbin/modprobe ] || ln -s /usr/sbin/modprobe /sbin/modprobe
ln -s /lab/lib/modules /lib/modules

if [ "${board:?}" = systemd ]; then
    cat >/etc/systemd/system/lab.service <<END
[Unit]
Wants=basic.target
After=basic.target
[Service]
Environment=PATH=$PATH board=systemd
ExecStart=/bin/sh /lab/systemd.sh
ExecStopPost=/busybox/poweroff -f
StandardOutput=tty
END
    exec /lib/systemd/systemd --unit=lab.service --show-status=no
fi

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
# Not busybox's shell, which would run its own `ip` in place of the real one.
if [ "$board" = ipvs ]; then /bin/dash /lab/ipvs.sh; else /bin/dash /lab/packets.sh; fi
# This ends the emulator even where the kernel has no way to power off.
reboot -f
