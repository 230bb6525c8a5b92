//! All that a gateway does with packets. It reaches the world through [`HostIo`], and is told the time.

mod allowance;
mod context;
mod datagrams;
mod destination;
mod dhcp;
mod dispatch;
mod dns;
mod flows;
mod forwards;
mod fragments;
mod guest;
mod host;
mod ingress;
mod journal;
mod lanes;
mod names;
mod neighbours;
mod output;
mod packet;
mod tcp;

pub use dispatch::{Router, RouterState};
pub use host::{
    DatagramKind, ForwardSocket, HostDatagrams, HostIo, HostListener, HostStream, IcmpReport, Incoming, LaneChannel,
    Moment, Token,
};
