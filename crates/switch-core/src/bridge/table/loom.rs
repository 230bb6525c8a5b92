//! A worker that reads and refreshes slots while another learns, in every order that the memory model allows.
//!
//! A rebuild is left to the test with real threads, because loom cannot see into `ArcSwap`.

use loom::thread;

use super::{AGEING_SECONDS, AddressKey, PortId, TableWriter};

const OLD_PORT: PortId = PortId(1);
const NEW_PORT: PortId = PortId(2);

/// All keys have one hash, so that they contend for the same slots.
fn key(word: u64, network: u16) -> AddressKey {
    AddressKey { word, hash: 0, network }
}

#[test]
fn a_new_address_shows_at_its_own_port_and_in_its_own_network_or_not_at_all() {
    loom::model(|| {
        let mut writer = TableWriter::new(8);
        let slots = writer.table.clone();
        let reader = thread::spawn(move || {
            // An empty slot has network 0 and port 0.
            assert!(slots.find(key(2, 0)).is_none());
            let port = slots.find(key(2, 7)).and_then(|slot| slot.port(0));
            assert!(matches!(port, None | Some(NEW_PORT)), "{port:?}");
        });
        writer.learn(key(2, 7), NEW_PORT, 0);
        reader.join().unwrap();
    });
}

#[test]
fn an_evicted_address_never_shows_at_the_port_of_a_later_one() {
    loom::model(|| {
        let mut writer = TableWriter::new(1);
        writer.learn(key(2, 0), OLD_PORT, 0);
        let slots = writer.table.clone();
        let reader = thread::spawn(move || slots.find(key(2, 0)).unwrap().port(0));
        writer.learn(key(4, 0), OLD_PORT, 0);
        writer.learn(key(6, 0), NEW_PORT, 0);
        assert!(matches!(reader.join().unwrap(), None | Some(OLD_PORT)));
        assert_eq!(writer.place_of(key(2, 0), 0), None);
    });
}

/// Where an address is once `change` has raced with a refresh from its old port, after its first sighting has aged.
fn check_refresh_against(change: fn(&mut TableWriter), expected: Option<PortId>) {
    loom::model(move || {
        let mut writer = TableWriter::new(8);
        writer.learn(key(2, 0), OLD_PORT, 0);
        let slots = writer.table.clone();
        let reader = thread::spawn(move || slots.find(key(2, 0)).unwrap().refresh(OLD_PORT, 1));
        change(&mut writer);
        reader.join().unwrap();
        assert_eq!(writer.place_of(key(2, 0), AGEING_SECONDS), expected);
    });
}

#[test]
fn a_refresh_keeps_an_address_while_another_is_learned() {
    check_refresh_against(|writer| writer.learn(key(4, 0), NEW_PORT, 1), Some(OLD_PORT));
}

#[test]
fn a_refresh_never_undoes_a_move() {
    check_refresh_against(|writer| writer.learn(key(2, 0), NEW_PORT, 1), Some(NEW_PORT));
}

#[test]
fn a_refresh_never_brings_back_a_forgotten_address() {
    check_refresh_against(|writer| writer.forget(OLD_PORT), None);
}
