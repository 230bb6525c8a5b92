//! Converts between the switch's own types and the protocol's, which must never change.

use vuswitch_core::{DropReason, PortSettings, PortState, Presence, Priority, Rate, Traffic, Warning, WarningKind};
use vuswitch_virtio_net::Features;

use super::{Counts, LARGEST_COUNT, Offer, PresenceName, PriorityName, SendRate, Settings, StateName, plain};

/// The protocol has only text, in which each warning of memory that is not shared names QEMU's remedy.
pub(crate) fn warning(text: &str) -> Warning {
    let kind = if text.contains("share=on") { WarningKind::MemoryNotShared } else { WarningKind::Other };
    Warning { kind, text: plain(text) }
}

/// Implements `From` both ways, for enums whose variants correspond.
macro_rules! corresponding {
    ($live:ident, $named:ident: $($from:ident $(($value:ident))? = $to:ident),*) => {
        impl From<$live> for $named {
            fn from(live: $live) -> Self {
                match live { $($live::$from $(($value))? => Self::$to $(($value))?,)* }
            }
        }

        impl From<$named> for $live {
            fn from(named: $named) -> Self {
                match named { $($named::$to $(($value))? => Self::$from $(($value))?,)* }
            }
        }
    };
}

corresponding!(Presence, PresenceName: Absent = Absent, Sending = Sending, Receiving = Receiving);
corresponding!(Priority, PriorityName: High = High, Normal = Normal, Low = Low);
corresponding!(Rate, SendRate: BitsPerSecond(rate) = BitsPerSecond, FramesPerSecond(rate) = FramesPerSecond);
corresponding!(PortState, StateName: Waiting = Waiting, Connected = Connected, Up = Up, Faulted(cause) = Faulted);

impl From<vuswitch_vhost_port::FeatureOffer> for Offer {
    fn from(offer: vuswitch_vhost_port::FeatureOffer) -> Self {
        Self { withheld: offer.withheld.0 }
    }
}

impl From<Offer> for vuswitch_vhost_port::FeatureOffer {
    fn from(offer: Offer) -> Self {
        Self { withheld: Features(offer.withheld) }
    }
}

impl From<&PortSettings> for Settings {
    fn from(settings: &PortSettings) -> Self {
        Self { mtu: settings.mtu, priority: settings.priority.into(), send_rate: settings.send_rate.map(Into::into) }
    }
}

impl From<Settings> for PortSettings {
    fn from(Settings { mtu, priority, send_rate }: Settings) -> Self {
        Self { mtu, priority: priority.into(), send_rate: send_rate.map(Into::into), ..Self::default() }
    }
}

impl From<Traffic> for Counts {
    fn from(Traffic { frames, bytes, drops }: Traffic) -> Self {
        Self { frames, bytes, drops: drops.iter().map(|(reason, count)| (reason.name().to_owned(), count)).collect() }
    }
}

impl From<&Counts> for Traffic {
    fn from(counts: &Counts) -> Self {
        let [frames, bytes] = [counts.frames, counts.bytes].map(|count| count.min(LARGEST_COUNT));
        let mut traffic = Self { frames, bytes, ..Self::default() };
        for reason in DropReason::ALL {
            traffic.drops.add(reason, counts.drops.get(reason.name()).map_or(0, |&count| count.min(LARGEST_COUNT)));
        }
        traffic
    }
}
