use std::path::Path;

use proptest::prelude::*;
use toml::de::DeTable;
use vuswitch_core::MAX_PORTS;

use super::file::MOST_MISTAKES;
use super::*;
use crate::keys::{PortSpec, SpecContext};

const CLEAN: &str = r#"workers = 2

[[port]]
path = "a.sock"
trunk = [20, "30-40"]
allow-mac = ["02:ab:00:00:00:01"]
send-rate = "100mbit"
isolated = true
"#;

fn load(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("file"), bytes).unwrap();
    let mut config =
        Config::load(&folder.path().join("file"), &Options::default(), &[]).map_err(|error| format!("{error:#}"))?;
    for path in config.ports.iter_mut().map(|port| &mut port.attachment.path) {
        *path = Path::new("/beside-the-file").join(path.strip_prefix(folder.path()).unwrap_or(path));
    }
    Ok(config)
}

#[test]
fn a_table_means_what_the_same_keys_mean_on_the_command_line() {
    let spec = "/beside-the-file/a.sock,trunk=20+30-40,allow-mac=02:ab:00:00:00:01,send-rate=100mbit,isolated=on";
    let options = Options { workers: Some(Workers::Fixed(2)), ..Options::default() };
    assert_eq!(
        load(CLEAN),
        Ok(Config { options, ports: vec![PortSpec::parse(spec, &SpecContext::default()).unwrap()] })
    );
}

#[test]
fn a_file_means_the_same_however_it_was_saved_or_typed() {
    let windows = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big_endian: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let typed = CLEAN
        .replace("02:ab:00:00:00:01", "02-AB-00-00-00-01")
        .replace("100mbit", "100 Mbit")
        .replace("= 2\n", "= '2'\n");
    let typed =
        typed.replace("true", "\"Yes\"").replace("allow-mac", "Allow_MAC").replace("[20, \"30-40\"]", "\"20, 30-40\"");
    for bytes in [windows.into_bytes(), utf16, big_endian, CLEAN.replace('\n', "\r").into_bytes(), typed.into_bytes()] {
        assert_eq!(load(bytes), load(CLEAN));
    }
}

#[test]
fn every_mistake_is_reported_once_with_its_line() {
    let text = "wokers = 2\n[[port]]\npath = 'a'\nvlna = 10\nmtu = 5\nlink = up\n[[port]]\nvlan = 1\n\
                [[port]]\npath = 'b'\n[[port]]\npath = 'c/b'\n[[ports]]\npath = 'd'\n";
    let complaint = load(text).unwrap_err();
    let expected = [
        (1, "nearest is workers"),
        (4, "nearest is vlan"),
        (5, "68"),
        (6, "quote"),
        (7, "no path"),
        (11, "already"),
        (13, "nearest is port"),
    ];
    assert_eq!(complaint.lines().count(), 1 + expected.len(), "{complaint}");
    for (line, (number, words)) in complaint.lines().skip(1).zip(expected) {
        assert!(line.contains(&format!("line {number}:")) && line.contains(words), "{complaint}");
    }
}

#[test]
fn a_character_that_only_looks_like_a_space_or_a_quote_is_named() {
    assert!(load("workers\u{a0}= 2").unwrap_err().contains("U+00A0"));
    assert!(load("strategy = “copy”").unwrap_err().contains("U+201C"));
}

#[test]
fn a_port_that_could_not_start_is_a_mistake() {
    assert!(load("workers = 2\n[[port]]\npath = 'a'\nworker = 2").unwrap_err().contains("no worker 2"));
    assert!(load(format!("[[port]]\npath = '{}'", "a".repeat(110))).unwrap_err().contains("107 bytes"));
    assert!(load("[[port]]\npath = 'a'\nallow-mac = []").unwrap_err().contains("allow-mac is empty"));
}

#[test]
fn files_that_are_too_large_or_no_text_are_refused_by_name() {
    assert!(load(vec![b'#'; (4 << 20) + 1]).unwrap_err().contains("4 MiB"));
    assert!(load(b"workers = 1\n# caf\xe9\n").unwrap_err().contains("line 2 is not UTF-8"));
    assert!(load(b"\xff\xfe#\0\n\0#").unwrap_err().contains("line 2 is not UTF-16LE"));
    assert!(load("[[port]]\npath = 'a'\n".repeat(MAX_PORTS + 1)).unwrap_err().lines().count() <= 1 + MOST_MISTAKES);
    assert!(load(format!("a = {}", "[".repeat(100_000))).is_err());
}

#[test]
fn text_without_quotes_is_named_with_its_remedy() {
    for (line, value) in [
        ("trunk = [10, 20-29]", "20-29"),
        ("trunk = [1000-1010, 5] # uplink", "1000-1010"),
        ("trunk = [\n  20-29,\n]", "20-29"),
        ("trunk = 10+20", "10+20"),
        ("send-rate = 100mbit", "100mbit"),
        ("allow-mac = [02:00:00:00:00:0a]", "02:00:00:00:00:0a"),
        ("network = lab", "lab"),
    ] {
        let complaint = load(format!("[[port]]\npath = 'a'\n{line}\n")).unwrap_err();
        assert!(complaint.ends_with(&format!("write \"{value}\"")) && complaint.lines().count() == 2, "{complaint}");
    }
    assert!(!load("[[port]]\npath = 'a'\ntrunk = [10, 20").unwrap_err().contains("quotes"));
}

#[test]
fn a_key_in_the_wrong_part_of_the_file_is_sent_to_the_right_one() {
    for option in ["workers = 3", "metrics = '9464'", "Log_Format = 'json'", "addresses-per-port = 5"] {
        assert!(load(format!("[[port]]\npath = 'a'\n{option}")).unwrap_err().contains("above the first [[port]]"));
    }
    for key in ["vlan = 3", "path = 'a'"] {
        assert!(load(key).unwrap_err().contains("below that port's [[port]]"));
    }
}

#[test]
fn ports_that_clash_are_found_among_thousands_that_do_not() {
    let crowd: String = (0..3000).map(|number| format!("[[port]]\npath = 'p{number}'\n")).collect();
    let first = "[[port]]\npath = 'a'\npeer = 'b'\n[[port]]\npath = 'tap:t'\n[[port]]\npath = 'v'\nvlan = 1\n";
    assert_eq!(load(format!("{first}{crowd}")).unwrap().ports.len(), 3003);
    for (last, complaint) in [
        ("'x/a'", "a port a already"),
        ("'stream:v'\nname = 'x'", "in use"),
        ("'tap:t'\nname = 'x'", "interface"),
        ("'xdp:t'\nname = 'x'", "interface"),
        ("'c'\npeer = 'b'", "one peer"),
        ("'c'\npeer = 'a'", "one peer"),
        ("'b'\nvlan = 1", "wire"),
        ("'c'\npeer = 'v'", "wire"),
    ] {
        let said = load(format!("{first}{crowd}[[port]]\npath = {last}\n")).unwrap_err();
        assert!(said.contains(complaint), "{said}");
    }
}

#[test]
fn the_parser_sees_few_errors_wherever_in_a_large_file_the_damage_starts() {
    let sound = "# nothing but a comment\n".repeat(5000);
    for junk in ["=\n", "=", "]", "a = x\n", "a = 1\n", "\u{1}", "é"] {
        for (before, after) in [("", ""), (&*sound, ""), (&*sound, "\n=\n"), ("=\n", "")] {
            let text = format!("{before}{}{after}", junk.repeat((1 << 18) / junk.len()));
            let part = syntax::part_worth_reading(&text);
            let errors = DeTable::parse_recoverable(part).1.len();
            assert!(errors < 200_000 && (errors < 9 || part.len() < before.len() + 70_000), "{junk:?}: {errors}");
            let complaint = load(&text).unwrap_err();
            assert!(complaint.lines().count() <= 1 + MOST_MISTAKES && complaint.len() < 20_000, "{junk:?}");
            assert!(complaint.contains(", line "), "{junk:?}: {complaint}");
        }
    }
}

#[test]
fn a_long_file_is_sound_wherever_its_starts_are_cut() {
    let comments = "# nothing but a comment\n".repeat(20_000);
    assert_eq!(load(CLEAN.replace("[20, ", &format!("[20,\n{comments}"))), load(CLEAN));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_loads_or_names_a_line(at in 0..CLEAN.len(), cut in 0..6usize, noise in "[\\[\\]\"'=,.\n#é0-9a-z-]{0,4}") {
        let text = format!("{}{noise}{}", &CLEAN[..at], &CLEAN[CLEAN.len().min(at + cut)..]);
        prop_assert!(load(text).err().is_none_or(|complaint| complaint.contains(", line ")));
    }
}

#[test]
fn defaults_hold_wherever_they_stand_and_their_mistakes_have_lines() {
    let config = load("[[port]]\npath = 'a'\n[[port]]\npath = 'tap:t'\n[Defaults]\nVLAN = 7\n").unwrap();
    assert_eq!(config.ports.iter().map(|port| port.policy.vlan).collect::<Vec<_>>(), [Some(7), None]);
    for (text, line, words) in [
        ("[defaults]\nvlna = 7", 2, "nearest is vlan"),
        ("[defaults]\nvlan = 0", 2, "not a VLAN"),
        ("[defaults]\nname = 'x'", 2, "every port"),
        ("[defaults]\npath = 'x'", 2, "[[port]]"),
        ("[defaults]\nworkers = 2", 2, "above [defaults]"),
        ("[defaults]\nqueues = 2", 2, "tap ports"),
        ("[defaults]\nowner = ''", 2, "owner is empty"),
        ("[defaults]\nvlan = 7\nqinq = 8", 3, "qinq"),
        ("[[defaults]]\nvlan = 7", 1, "one bracket"),
        ("[default]\nvlan = 7", 1, "nearest is defaults"),
    ] {
        let complaint = load(text).unwrap_err();
        assert!(complaint.contains(&format!("line {line}: ")) && complaint.contains(words), "{complaint}");
    }
}
