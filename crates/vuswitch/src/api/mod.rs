//! The switch that both the daemon and other programs use.

#[cfg(feature = "daemon")]
pub mod attach;
#[cfg(feature = "daemon")]
pub mod doctor;
#[cfg(feature = "daemon")]
pub mod limits;
#[cfg(feature = "daemon")]
pub mod monitor;
#[cfg(feature = "daemon")]
pub mod ports;
#[cfg(feature = "daemon")]
pub mod reach;
#[cfg(feature = "daemon")]
pub mod reports;
pub mod switch;
