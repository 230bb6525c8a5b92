#!/bin/sh
# Prints one host's FRR configuration, for a full mesh of BGP sessions that carry only EVPN routes.
set -eu
address=${1:?usage: $0 THIS_HOSTS_ADDRESS EVERY_HOSTS_ADDRESS...}
shift

cat <<END
router bgp 65000
 bgp router-id $address
 no bgp default ipv4-unicast
 neighbor hosts peer-group
 neighbor hosts remote-as internal
 neighbor hosts update-source $address
 neighbor hosts timers connect 2
END
for host; do
    [ "$host" = "$address" ] || echo " neighbor $host peer-group hosts"
done
cat <<END
 address-family l2vpn evpn
  neighbor hosts activate
  advertise-all-vni
 exit-address-family
END
