# shellcheck shell=sh
# Runs inside the VM under systemd: the life of the .deb, from install to purge.
# shellcheck source=tests/vm/node.sh
. /lab/node.sh
exec 2>&1
unit=edge-kube-proxy.service
property() { systemctl show --value -p "$1" $unit; }
is() { [ "$(property "$1")" = "$2" ]; }
says() { property StatusText | grep -q "$1"; }
install_package() { dpkg -i /lab/package.deb >/tmp/proxy.log; }
configure() { echo "EDGE_KUBE_PROXY_ARGS=\"$1\"" >/etc/default/edge-kube-proxy; }
has_rules() { iptables-legacy-save | grep -q KUBE-SERVICES; }

echo "systemd: $(systemctl --version | head -n 1)"
build_node
for pod in b c; do ip netns exec $pod nc -ll -p 8081 -e echo $pod & done
check "the package installs" install_package
check "a first install starts nothing" is ActiveState inactive
configure "--master=http://127.0.0.1:1"
check "a start does not wait for the API server" systemctl -q enable --now $unit
check "the status line says that it waits" eventually says "waiting for the API server"

configure "$PROXY_FLAGS"
mkdir -p /etc/systemd/system/$unit.d
printf '[Service]\nWatchdogSec=10\n' >/etc/systemd/system/$unit.d/short-watchdog.conf
systemctl daemon-reload
systemctl restart $unit
check "the status line counts Services" eventually says "^5 IPv4 and 1 IPv6 Services on iptables-legacy$"
check "the sandbox permits modules, rules and routes" answers a a 10.96.0.12
check "it permits sysctls" grep -qx 86400 /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established
doctor_is_content() { edge-kube-proxy doctor | tee /tmp/proxy.log | grep -q "No findings"; }
check "doctor finds the proxy, and nothing wrong" doctor_is_content
logged() { journalctl -u $unit -o cat -p "$1" | grep -q "$2"; }
check "warnings reach the journal with their priority and no time" logged warning..warning "^http://127.0.0.1:1: "

before="$(property MainPID)"
while [ ! -e /tmp/enough ]; do ask a 10.96.0.12; done >/tmp/answers &
client=$!
check "an upgrade installs" install_package
eventually is_healthy
touch /tmp/enough
wait $client
check "it restarts the proxy" not is MainPID "$before"
check "it keeps the configuration" grep -q from-file /etc/default/edge-kube-proxy
check "it loses none of $(wc -l </tmp/answers) connections" [ "$(sort -u /tmp/answers)" = a ]

sleep 12
check "the watchdog is fed" is NRestarts 0
kill -STOP "$(property MainPID)"
check "a stuck proxy is restarted" eventually logged info "Watchdog timeout"
kill -CONT "$(property MainPID)" 2>/dev/null
eventually is_healthy
systemd-analyze security $unit | tail -n 1

dpkg --purge edge-kube-proxy >/tmp/proxy.log 2>&1
check "a purge removes the rules" not has_rules
check "and the state" [ ! -e /var/lib/edge-kube-proxy ]
check "and the link that enabled it" [ ! -L /etc/systemd/system/multi-user.target.wants/$unit ]
install_package
# shellcheck disable=SC2086
/lab/edge-kube-proxy $PROXY_FLAGS 2>/dev/null &
eventually is_healthy
dpkg --purge edge-kube-proxy >/tmp/proxy.log 2>&1
check "a purge spares the rules of a proxy that runs" has_rules
echo "PASS systemd"
