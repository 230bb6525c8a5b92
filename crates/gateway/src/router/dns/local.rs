//! The names that the gateway knows by itself.

use std::net::IpAddr;

use super::message::{A, AAAA, DnsQuery, PTR, ResponseCode, encode_name, reversed_address};
use crate::router::context::RouterContext;
use crate::subnets::GatewayRole;

pub const DOMAIN: &str = ".internal";
const HOST: &str = "host";
/// So many fit the shortest datagram that a resolver takes.
const MOST_RECORDS: usize = 8;

/// For a guest's name, the host's, or an address of the gateway's subnets.
pub fn of_the_link(query: &DnsQuery, cx: &RouterContext) -> Option<Vec<u8>> {
    let subnets = &cx.settings.subnets;
    if let Some(address) = reversed_address(&query.name).filter(|&address| subnets.contains(address)) {
        let port = if subnets.role_of(address) == Some(GatewayRole::Router) { Some(HOST) } else { cx.port_at(address) };
        return Some(pointing_to(query, port.map(|port| format!("{port}{DOMAIN}"))));
    }
    let name = query.name.strip_suffix(DOMAIN)?;
    let addresses = if name == HOST {
        let own =
            subnets.own_addresses().filter(|&(address, role)| role == GatewayRole::Router && subnets.contains(address));
        own.map(|(address, _)| address).collect()
    } else {
        let leased = cx.leases.iter().filter(|lease| lease.is_active(cx.unix_time)).map(|lease| &*lease.port);
        let fixed = cx.settings.fixed_leases.keys().map(String::as_str);
        let mut ports = fixed.chain(leased).chain(cx.guests.keys().map(|port| &**port));
        let exact = cx.guests.get_key_value(name).map(|(port, _)| &**port);
        cx.addresses_of(exact.or_else(|| ports.find(|port| port.eq_ignore_ascii_case(name)))?)
    };
    (!addresses.is_empty()).then(|| with_addresses(query, &addresses))
}

/// For what the host's `/etc/hosts` has.
pub fn of_the_host(query: &DnsQuery, cx: &RouterContext) -> Option<Vec<u8>> {
    let hosts = &cx.resolver.hosts;
    match reversed_address(&query.name) {
        Some(address) => {
            hosts.iter().find(|(_, all)| all.contains(&address)).map(|(name, _)| pointing_to(query, Some(name.clone())))
        }
        None if matches!(query.kind, A | AAAA) => {
            // What is loopback to the host is the router to a guest.
            let is_guests_own = query.name.contains("localhost") || query.name.ends_with("-loopback");
            let seen = |&address: &IpAddr| match address.is_loopback() && !is_guests_own {
                true => cx.settings.subnets.router_for(address),
                false => address,
            };
            hosts.get(&*query.name).map(|all| with_addresses(query, &all.iter().map(seen).collect::<Vec<_>>()))
        }
        None => None,
    }
}

fn with_addresses(query: &DnsQuery, addresses: &[IpAddr]) -> Vec<u8> {
    let data = addresses.iter().filter_map(|address| match (address, query.kind) {
        (IpAddr::V4(address), A) => Some(address.octets().to_vec()),
        (IpAddr::V6(address), AAAA) => Some(address.octets().to_vec()),
        _ => None,
    });
    query.answer(ResponseCode::Success, &data.take(MOST_RECORDS).collect::<Vec<_>>())
}

fn pointing_to(query: &DnsQuery, name: Option<String>) -> Vec<u8> {
    match name.as_deref().and_then(encode_name) {
        Some(name) if query.kind == PTR => query.answer(ResponseCode::Success, &[name]),
        Some(_) => query.answer(ResponseCode::Success, &[]),
        None => query.answer(ResponseCode::NoSuchName, &[]),
    }
}
