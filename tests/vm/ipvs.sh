# shellcheck shell=sh
# Runs inside the VM: sets up IPVS as kube-proxy's IPVS mode leaves it, starts the proxy, and
# checks what stays and what goes.
# shellcheck source=tests/vm/node.sh
. /lab/node.sh
PATH="/lab:$PATH"

start() {
    # shellcheck disable=SC2086
    setpriv --bounding-set=-all,+net_admin,+net_raw,+sys_module edge-kube-proxy $PROXY_FLAGS 2>/tmp/proxy.log &
    proxy=$!
}
stop() { kill "$proxy" && wait "$proxy"; }
has_link() { ip link show kube-ipvs0 >/dev/null 2>&1; }
has_address() { ip addr show dev kube-ipvs0 | grep -q " $1/"; }
has_server() { ipvsadm --save -n | grep -qF -- "-A -t $1 "; }
has_real_server() { ipvsadm --save -n | grep -qF -- "-t $1 -r $2 "; }
edit_objects() { sed "$1" /lab/objects.yaml >/lab/draft && mv /lab/draft /lab/objects.yaml; }

# add_server ADDRESS REAL_SERVER...
add_server() {
    address="$1"
    shift
    ipvsadm -A -t "$address" -s rr
    for real in "$@"; do ipvsadm -a -t "$address" -r "$real" -m; done
}

# The open connection echoes each line that is written to descriptor 3.
echoes() { echo "$1" >&3 && eventually grep -qx "$1" /tmp/echoed; }

build_node
ip -n outside route add default via 192.0.2.1
modprobe br_netfilter

# A bridge stands in for the dummy link, whose module the VM lacks.
ip link add kube-ipvs0 type bridge
ip addr add 10.96.0.99/32 dev kube-ipvs0
start
check "without IPVS, a link that holds no Service's address goes" eventually not has_link
expect "the proxy has not loaded ip_vs" not test -e /proc/net/ip_vs
check "the proxy stops" stop
check "cleanup succeeds" edge-kube-proxy cleanup

modprobe ip_vs
echo 1 >/proc/sys/net/ipv4/vs/conntrack
ip link add kube-ipvs0 type bridge
for address in 10.96.0.10 10.96.0.12 10.96.0.13 10.96.0.99; do ip addr add $address/32 dev kube-ipvs0; done
for address in fd00:96::10 fd00:96::99; do ip addr add $address/128 dev kube-ipvs0 nodad; done
ipset create KUBE-NODE-PORT-TCP bitmap:port range 0-65535
ipset add KUBE-NODE-PORT-TCP 30010
ipset add KUBE-NODE-PORT-TCP 30098
ipset create KUBE-EXTERNAL-IP hash:ip,port
ipset add KUBE-EXTERNAL-IP 192.0.2.1,tcp:443
add_server 10.96.0.10:80 10.244.1.12:8080 10.244.1.99:8080
add_server 10.96.0.10:81 10.244.1.12:8080
add_server 10.96.0.12:80 10.244.1.11:7000
add_server 10.96.0.13:80
add_server 10.96.0.99:80 10.244.1.12:8080
add_server '[fd00:96::10]:80' '[fd00:244::12]:8080' '[fd00:244::99]:8080'
add_server '[fd00:96::99]:80' '[fd00:244::12]:8080'
add_server 192.0.2.1:30010 10.244.1.12:8080
add_server 192.0.2.1:30098 192.0.2.100:8080
add_server 192.0.2.1:30099 10.244.1.12:8080
add_server 192.0.2.1:443 192.0.2.100:8443
# As kube-vip balances the API servers.
add_server 192.0.2.1:6443 192.0.2.100:6443
ip -n b route add default via 10.244.1.1
check "IPVS serves a deleted Service" answers b outside 10.96.0.99
check "and a withdrawn node port" answers b outside 192.0.2.1 30099

# The Service `hairpin` gets an endpoint that echoes.
edit_objects '/port: 5353/s/8080/7000/'
ip netns exec a socat TCP4-LISTEN:7000,fork PIPE &
mkfifo /tmp/lines
ip netns exec c socat - TCP4:10.96.0.12:80,retry=50,interval=0.2 </tmp/lines >/tmp/echoed &
exec 3>/tmp/lines
check "a connection is open through IPVS" echoes before

start
check "the proxy becomes healthy" eventually is_healthy
check "a deleted Service's address goes" eventually not has_address 10.96.0.99
check "in IPv6 too" eventually not has_address fd00:96::99
expect "so does that of a Service without endpoints" not has_address 10.96.0.13
for server in 10.96.0.10:81 10.96.0.13:80 10.96.0.99:80 '[fd00:96::99]:80' 192.0.2.1:30098 192.0.2.1:30099 192.0.2.1:443; do
    expect "the virtual server $server has gone" not has_server "$server"
done
expect "the deleted Service no longer answers" not answers b outside 10.96.0.99
expect "nor does the withdrawn node port" not answers b outside 192.0.2.1 30099
expect "an endpoint stays a real server" has_real_server 10.96.0.10:80 10.244.1.12:8080
expect "in IPv6 too" has_real_server '[fd00:96::10]:80' '[fd00:244::12]:8080'
expect "and behind a node port" has_real_server 192.0.2.1:30010 10.244.1.12:8080
expect "a former endpoint does not" not has_real_server 10.96.0.10:80 10.244.1.99:8080
expect "nor in IPv6" not has_real_server '[fd00:96::10]:80' '[fd00:244::99]:8080'
expect "the open connection has survived" echoes after
expect "the log names the virtual server that may be another program's" grep -q "another program's: tcp 192.0.2.1:6443" /tmp/proxy.log

edit_objects 's/nodePort: 30010/nodePort: 30011/'
expect "a node port that is withdrawn later goes" eventually not has_server 192.0.2.1:30010
expect "the open connection still works" echoes later
check "the proxy stops" stop
check "cleanup succeeds" edge-kube-proxy cleanup
expect "it removes the link" not has_link
expect "only the other program's virtual server is left" [ "$(ipvsadm --save -n | grep -c -- ^-A)" = 1 ]
expect "and that is whole" has_real_server 192.0.2.1:6443 192.0.2.100:6443
[ "$failures" = 0 ] || fail "$failures of the checks"
echo "PASS ${board:?}"
