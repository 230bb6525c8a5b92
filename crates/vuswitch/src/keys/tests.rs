use std::path::Path;

use vuswitch_core::Rate;
use vuswitch_keys::{KeyError, KeyInfo};

use super::*;

fn parse(text: &str) -> Result<PortSpec, KeyError> {
    PortSpec::parse(text, &SpecContext { directory: Some("/vms".into()), ..SpecContext::default() })
}

fn neighbours(specs: &[&str]) -> Neighbours {
    let mut neighbours = Neighbours::default();
    for spec in specs {
        neighbours.insert(&parse(spec).unwrap()).unwrap();
    }
    neighbours
}

#[test]
fn a_path_alone_names_the_port_after_its_file() {
    let spec = parse("net/a.sock").unwrap();
    assert_eq!((spec.name.as_str(), spec.attachment.path.as_path()), ("a", Path::new("/vms/net/a.sock")));
}

#[test]
fn host_ports_have_default_names_and_are_stored_whole() {
    for (text, name) in
        [("tap:t0,queues=2", "t0"), ("xdp:eth1,force=on", "eth1"), ("stream:s.sock", "s"), ("nat,forward=1:2", "nat")]
    {
        let spec = parse(text).unwrap();
        assert_eq!(spec.name, name);
        let context = SpecContext { default_strategy: StrategyName::S2h, ..SpecContext::default() };
        assert_eq!(PortSpec::from_stored(&spec.to_stored(), &context).unwrap(), spec);
    }
    assert_eq!(parse("./nat").unwrap().attachment.kind, AttachmentKind::VhostUser);
    assert!(neighbours(&["tap:t0"]).insert(&parse("xdp:t0,name=x").unwrap()).is_err());
}

#[test]
fn two_commas_are_a_comma_in_the_path() {
    let spec = parse("/x,,y.sock,name=z").unwrap();
    assert_eq!((spec.name.as_str(), spec.attachment.path.as_path()), ("z", Path::new("/x,y.sock")));
}

#[test]
fn spellings_of_one_setting_are_equal() {
    let clean = parse("a.sock,send-rate=1500kbit,priority=high,disable=packed+event-idx").unwrap();
    assert_eq!(clean, parse("./a.sock,Send_Rate=1.5 Mbit/s, priority=HIGH,disable=EVENT_IDX + packed,").unwrap());
    assert_eq!(clean.settings.send_rate, Some(Rate::BitsPerSecond(1_500_000)));
    assert_eq!(parse("a,send-rate=10kpps").unwrap().settings.send_rate, Some(Rate::FramesPerSecond(10_000)));
}

#[test]
fn policy_values_mean_the_same_however_they_are_typed() {
    let clean = parse("a,trunk=20-40+50,allow-mac=02:ab:00:00:00:01,isolated=on,link=down").unwrap();
    for address in ["02-AB-00-00-00-01", "2:ab:0:0:0:1", "02ab.0000.0001", "02AB00000001"] {
        let typed = parse(&format!("a,trunk=50+30 - 40+20-29+35,allow_mac={address},isolated=YES,link=false")).unwrap();
        assert_eq!((&typed, &*typed.given.0["allow-mac"]), (&clean, "02:ab:00:00:00:01"));
        assert_eq!(PortSpec::from_stored(&typed.to_stored(), &SpecContext::default()).unwrap(), clean);
    }
    let cleared = ["trunk=none", "allow-mac=none", "isolated=off", "link=up"].map(str::to_owned);
    assert_eq!(clean.with(&cleared).unwrap(), parse("a").unwrap());
}

#[test]
fn a_wire_has_two_ends_and_no_filters() {
    let beside = |new: &str, others: &[&str]| neighbours(others).insert(&parse(new).unwrap()).is_ok();
    assert!(beside("a,peer=b", &["b,peer=a", "c,peer=d", "e,vlan=1"]) && beside("b,link=down", &["a,peer=b"]));
    for (new, others) in [
        ("a,peer=a", &[][..]),
        ("a,peer=b", &["b,peer=c"]),
        ("a,peer=b", &["c,peer=b"]),
        ("a,peer=b", &["c,peer=a"]),
        ("a,peer=b", &["b,vlan=1"]),
        ("b,isolated=on", &["a,peer=b"]),
    ] {
        assert!(!beside(new, others), "{new} beside {others:?}");
    }
}

#[test]
fn each_mistake_is_named_with_its_remedy() {
    for (text, expected) in [
        ("", "empty"),
        (",mtu=1500", "socket's path"),
        ("a,mut=1500", "the nearest is mtu"),
        ("a,vlan=4095", "1 to 4094"),
        ("a,trunk=30-20", "backwards"),
        ("a,allow-mac=02:00:00:00:00", "not a MAC address"),
        ("a,allow-mac=ff:ff:ff:ff:ff:ff", "multicast"),
        ("a,isolated=maybe", "on or off"),
        ("a,mtu=20", "from 68 to 65535"),
        ("a,mtu=1500,mtu=9000", "twice"),
        ("a,b", "key=value"),
        ("a,send-rate=100", "such as 100mbit"),
        ("a,send-rate=0pps", "above 0"),
        ("a,send-rate=5mbps", "mbit"),
        ("a,disable=warp", "packed"),
        ("a,socket=server", "listen, connect"),
        ("a,group=no such group", "no such group"),
        ("a,socket=connect,group=0", "leave out group"),
        ("a\nb.sock", "control characters"),
        ("tap:", "1 to 15"),
        ("tap:tap%d", "1 to 15"),
        ("xdp:sixteen-letters-", "1 to 15"),
        ("stream:", "socket's path"),
        ("nat:x", "name=NAME"),
        ("tap:t,queues=65", "from 1 to 64"),
        ("tap:t,strategy=copy", "a key of vhost-user and vsock ports, and not of tap ports"),
        ("nat,group=0", "shared ports, and not of nat ports"),
        ("a,forward=1:2", "a key of nat ports"),
        ("nat,forward=22", "such as 2222:22"),
        ("nat,forward=80:80+0.0.0.0:80:81", "earlier forward"),
    ] {
        let message = format!("{:#}", parse(text).unwrap_err());
        assert!(message.contains(expected) && !message.contains('\n'), "{text:?}: {message}");
    }
}

#[test]
fn an_empty_value_lifts_no_restriction() {
    let parse = |keys: &str| PortSpec::parse(&format!("a,{keys}"), &SpecContext::default());
    for keys in ["allow-mac=", "allow-mac=+", "vlan=", "trunk= ", "network=", "peer="] {
        assert!(format!("{:#}", parse(keys).unwrap_err()).contains("write none"), "{keys}");
    }
    for keys in ["allow-mac=none", "vlan=5,trunk="] {
        PortSpec::from_stored(&parse(keys).unwrap().to_stored(), &SpecContext::default()).unwrap();
    }
}

#[test]
fn a_port_that_is_removed_frees_what_it_had() {
    let mut ports = neighbours(&["a,peer=b", "b", "tap:t"]);
    assert!(ports.insert(&parse("c,peer=b").unwrap()).is_err());
    ports.remove("t");
    ports.remove("a");
    for spec in ["a,name=t,vlan=1", "xdp:t,name=a", "c,peer=b"] {
        ports.insert(&parse(spec).unwrap()).unwrap();
    }
}

#[test]
fn a_programs_own_strategy_is_known_only_in_its_context() {
    let context = SpecContext { custom_strategies: vec!["dma"], ..SpecContext::default() };
    let spec = PortSpec::parse("a", &context).unwrap().with(&["strategy=DMA".to_owned()]).unwrap();
    assert_eq!(spec.attachment.strategy, StrategyName::Custom("dma"));
    assert!(parse("a,strategy=dma").unwrap_err().to_string().ends_with("use one of copy, remap, s2h"));
}

#[test]
fn a_port_of_this_process_takes_policy_and_no_socket() {
    let with = |keys: &str| PortSpec::in_process("vm").with(&split_settings(&[keys.to_owned()]));
    assert_eq!(with("vlan=7,priority=low").unwrap().policy.vlan, Some(7));
    assert!(with("group=0").unwrap_err().to_string().contains("not of in-process ports"));
    assert_eq!(parse("in-process").unwrap().attachment.kind, AttachmentKind::VhostUser);
}

/// The key's row in the manual, as far as its declaration determines it.
/// With `UPDATE_DOCS=1`, it writes the table.
#[test]
fn the_manual_has_each_key_as_it_is_declared() {
    const HEAD: &str = "| key | ports | live | meaning |\n|---|---|---|---|\n";
    let row = |key: &KeyInfo| {
        let live = if key.is_live { "yes" } else { "no" };
        format!("| `{}={}` | {} | {live} | {} |\n", key.name, key.values.replace('|', "\\|"), kinds_of(key), key.help)
    };
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/keys.md");
    let page = std::fs::read_to_string(path).unwrap();
    let generated = [page.split_once(HEAD).unwrap().0, HEAD, &all_keys().map(row).collect::<String>()].concat();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, generated).unwrap();
    }
    assert!(page == generated, "docs/keys.md is out of date; run this test with UPDATE_DOCS=1");
}

#[test]
fn each_key_has_a_name_of_its_own_in_normal_form() {
    for key in all_keys() {
        assert_eq!(normal_key(key.name), key.name);
        assert_eq!(all_keys().filter(|other| other.name == key.name).count(), 1, "{}", key.name);
    }
}

/// A running switch goes by the attachment, and the manual by the declaration.
#[test]
fn a_key_is_live_exactly_if_it_leaves_the_attachment_alone() {
    let ports = ["a", "tap:t", "xdp:x", "nat", "netns:/n", "vxlan:192.0.2.1,vni=1", "vsock:v", "shared:s,size=1M"]
        .map(|target| parse(target).unwrap());
    for key in all_keys().filter(|key| key.name != NAME.info.name) {
        let values = key.values.split('|').chain(["2", "1000", "02:00:00:00:00:01", "192.0.2.9"]);
        let changes_attachment = |(port, value): (&PortSpec, &str)| {
            let mut changed = port.clone();
            changed.set(key.name, value).is_ok() && !port.attachment.can_become(&changed.attachment)
        };
        let mut attempts = values.flat_map(|value| ports.iter().map(move |port| (port, value)));
        assert_eq!(attempts.any(changes_attachment), !key.is_live, "{}", key.name);
    }
}

fn with_defaults(keys: &[(&str, &str)]) -> SpecContext {
    let defaults = DefaultKeys::parse(keys.iter().copied(), &SpecContext::default()).unwrap();
    SpecContext { defaults, ..SpecContext::default() }
}

#[test]
fn a_default_gives_way_to_a_key_that_leaves_no_room_for_it() {
    let keys = [("vlan", "10"), ("group", "0"), ("snooping", "on"), ("setter", "fifo"), ("strategy", "s2h")];
    let context = with_defaults(&keys);
    for (own, lacking) in [
        ("", &[][..]),
        ("qinq=5", &["vlan"]),
        ("socket=connect", &["group"]),
        ("mirror=b", &["snooping"]),
        ("strategy=copy", &["setter"]),
    ] {
        let spec = PortSpec::parse(&format!("a,{own}"), &context).unwrap();
        let missing: Vec<_> = keys.iter().map(|it| it.0).filter(|&key| !spec.given.0.contains_key(key)).collect();
        assert_eq!(missing, lacking, "{own}");
    }
    assert_eq!(PortSpec::parse("a,vlan=none", &context).unwrap().policy.vlan, None);
    assert_eq!(PortSpec::parse("tap:t", &context).unwrap().policy.vlan, None);
}

#[test]
fn a_port_depends_on_its_own_keys_and_the_last_defaults_alone() {
    let keys = [("vlan", "10"), ("mtu", "1400"), ("snooping", "on"), ("owner", "0"), ("isolated", "on")];
    let subsets = (0..1 << keys.len()).map(|bits| (0..).zip(keys).filter(move |(place, _)| bits >> place & 1 == 1));
    let contexts: Vec<_> = subsets.map(|keys| with_defaults(&keys.map(|it| it.1).collect::<Vec<_>>())).collect();
    for (old, new) in contexts.iter().zip(contexts.iter().rev()) {
        for own in ["qinq=5", "mtu=1400", "mirror=b", "owner=none"] {
            let changed = PortSpec::parse("a", old).unwrap().with(&[own.to_owned()]).unwrap();
            let expected = PortSpec::parse(&format!("a,{own}"), new).unwrap();
            assert_eq!(changed.under(&new.defaults).unwrap(), expected);
            assert_eq!(changed.to_stored().settings.len(), 1);
        }
    }
}
