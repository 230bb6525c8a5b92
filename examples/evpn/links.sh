#!/bin/sh
# Makes one host's devices: the TAP evpn0 for the switch, and a bridge from it to VXLAN network 100.
set -eu
usage="usage: $0 THIS_HOSTS_ADDRESS USER_OF_THE_SWITCH"
address=${1:?$usage}
user=${2:?$usage}

ip tuntap add evpn0 mode tap multi_queue user "$user"
# BGP says where each address is, so the tunnel learns nothing by itself.
ip link add vxlan100 type vxlan id 100 local "$address" dstport 4789 nolearning
ip link add br100 type bridge
for device in evpn0 vxlan100 br100; do
    # Otherwise guests could reach this host at an IPv6 link-local address.
    [ ! -d /proc/sys/net/ipv6 ] || echo 1 >"/proc/sys/net/ipv6/conf/$device/disable_ipv6"
done
ip link set br100 arp off up
ip link set vxlan100 master br100
bridge link set dev vxlan100 learning off
ip link set vxlan100 up
ip link set evpn0 master br100 up
