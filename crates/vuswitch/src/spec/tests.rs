use vuswitch_core::Rate;

use super::*;

fn parse(text: &str) -> Result<PortSpec> {
    PortSpec::parse(text, Some(Path::new("/vms")), StrategyName::Copy)
}

#[test]
fn a_path_alone_names_the_port_after_its_file() {
    let spec = parse("net/a.sock").unwrap();
    assert_eq!((spec.name.as_str(), spec.attachment.path.as_path()), ("a", Path::new("/vms/net/a.sock")));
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
fn each_mistake_is_named_with_its_remedy() {
    for (text, expected) in [
        ("", "empty"),
        (",mtu=1500", "socket's path"),
        ("a,mut=1500", "the keys are"),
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
    ] {
        let message = format!("{:#}", parse(text).unwrap_err());
        assert!(message.contains(expected) && !message.contains('\n'), "{text:?}: {message}");
    }
}
