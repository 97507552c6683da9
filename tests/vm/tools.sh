# shellcheck shell=sh
# Sourced inside the VM: the iptables tools, and what they say without asking the proxy.

NAMES="iptables iptables-save iptables-restore ip6tables ip6tables-save ip6tables-restore"

# Puts the tools in /lab/iptables in the place of Debian's, under the names that their version has.
install_own_iptables() {
    rm /usr/sbin/iptables* /usr/sbin/ip6tables* /usr/sbin/xtables-*
    extensions="$(echo /usr/lib/*/xtables)"
    rm -r "$extensions"
    ln -s /lab/iptables/xtables "$extensions"
    loader="$(find /lab/iptables -name loader)"
    for kind in "" -legacy -nft; do
        multi="xtables$kind-multi"
        [ -e "/lab/iptables/$multi" ] || continue
        mkdir "/lab/iptables/as$kind"
        cat >"/usr/sbin/$multi" <<END
#!/bin/sh
export XTABLES_LIBDIR=$extensions LD_LIBRARY_PATH=/lab/iptables
exec $loader "/lab/iptables/as$kind/\${0##*/}" "\$@"
END
        chmod +x "/usr/sbin/$multi"
        for name in $NAMES; do
            full="${name%%-*}$kind${name#*tables}"
            ln -s "$multi" "/usr/sbin/$full"
            ln -s "../$multi" "/lab/iptables/as$kind/$name"
            ln -sf "../$multi" "/lab/iptables/as$kind/$full"
        done
    done
}

# make_plain BACKEND  Before 1.8 there is only legacy, which has the plain names already.
make_plain() {
    [ -e "/usr/sbin/xtables-$1-multi" ] || return 0
    for name in $NAMES; do ln -sf "xtables-$1-multi" "/usr/sbin/$name"; done
}

# tool BACKEND [STEM]  The name of that backend's iptables, or ip6tables.
tool() {
    if [ -e /usr/sbin/xtables-multi ]; then echo "${2:-iptables}"; else echo "${2:-iptables}-$1"; fi
}

# takes TOOL TABLE CHAIN RULE...  Without nf_tables, some versions of iptables-nft never return.
takes() {
    program="$1" table="$2"
    shift 2
    timeout 30 "$program" -w -t "$table" -I "$@" 2>/dev/null && "$program" -w -t "$table" -F "$1"
}

can_serve() {
    takes "$(tool "$1")" nat OUTPUT -p tcp -m conntrack --ctstate NEW -j DNAT --to-destination 192.0.2.9
}

# Before 4.18 only the first nat table sees packets, so one boot cannot try both backends.
shares_nat_hooks() { [ "$(uname -r | awk -F. '{print $1 * 1000 + $2}')" -ge 4018 ]; }

# find_lacking BACKEND  What a line of `boards` would list for this kernel.
find_lacking() {
    while read -r module table rule; do
        # shellcheck disable=SC2086
        takes "$(tool "$1")" "$table" $rule || printf '%s ' "$module"
    done <<END
iptable_filter filter OUTPUT
ipt_REJECT filter OUTPUT -p 253 -j REJECT
xt_MASQUERADE nat POSTROUTING -j MASQUERADE
xt_mark nat OUTPUT -j MARK --set-mark 1
xt_comment nat OUTPUT -m comment --comment trial
xt_addrtype nat OUTPUT -m addrtype --dst-type LOCAL
xt_statistic nat OUTPUT -m statistic --mode random --probability 0.5
xt_recent nat OUTPUT -m recent --set
xt_sctp nat OUTPUT -p sctp --dport 1
END
    takes "$(tool "$1" ip6tables)" nat OUTPUT -j DNAT --to-destination fd00::9 || printf 'ip6table_nat '
    modprobe -q br_netfilter
    [ -d /proc/sys/net/bridge ] || printf 'br_netfilter '
    has_conntrack_netlink || printf 'nf_conntrack_netlink '
}

# An empty request for conntrack's statistics, whose reply is of the same type unless it fails.
has_conntrack_netlink() {
    printf '\24\0\0\0\5\1\1\0\0\0\0\0\0\0\0\0\0\0\0\0' |
        socat - SOCKET-SENDTO:16:3:12:x00000000000000000000 2>/dev/null | od -An -tx1 -j4 -N2 |
        grep -q '05 01'
}

# rules_in BACKEND...  Every rule and every chain that is not built in, except for kubelet's.
rules_in() {
    for each in "$@"; do
        for stem in iptables ip6tables; do
            [ $stem = iptables ] || has_ipv6 || continue
            "$(tool "$each" $stem)-save" 2>/dev/null || echo "-- $stem-save of $each fails"
        done
    done | grep -e '^-' -e '^:[^ ]* - ' | grep -v KUBE-IPTABLES-HINT
}
