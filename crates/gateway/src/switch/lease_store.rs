//! The leases of all of a switch's gateways, and the file that keeps them across restarts.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vuswitch_port_runtime::{lock, replace_file};

use crate::lease::{Lease, unix_time};

const VERSION: u64 = 1;

/// Every later version must read this form.
#[derive(Default, Serialize, Deserialize)]
struct LeaseFileV1 {
    version: u64,
    /// By the name of the gateway's port.
    gateways: BTreeMap<String, Vec<Lease>>,
}

/// The default has no file. Clones are the same.
#[derive(Clone, Default)]
pub struct LeaseStore {
    path: Option<PathBuf>,
    contents: Arc<Mutex<LeaseFileV1>>,
}

impl LeaseStore {
    /// A file that is missing is empty. One that is damaged is refused, and left as it is.
    pub fn open(path: PathBuf) -> io::Result<Self> {
        let read = || match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(LeaseFileV1::default()),
            text => {
                let contents: LeaseFileV1 = serde_json::from_str(text?.trim_start_matches('\u{feff}'))?;
                let other = || {
                    io::Error::other(format!(
                        "it has version {}, and this vuswitch reads version {VERSION}",
                        contents.version
                    ))
                };
                if contents.version == VERSION { Ok(contents) } else { Err(other()) }
            }
        };
        let contents = read().map_err(|error: io::Error| {
            io::Error::other(format!("the lease file {path:?} cannot be used: {error}; mend it, or move it away"))
        })?;
        Ok(Self { path: Some(path), contents: Arc::new(Mutex::new(contents)) })
    }

    pub(super) fn of(&self, gateway: &str) -> Vec<Lease> {
        lock(&self.contents).gateways.get(gateway).cloned().unwrap_or_default()
    }

    pub(super) fn save(&self, gateway: &str, leases: Vec<Lease>) -> io::Result<()> {
        let mut contents = lock(&self.contents);
        // Gateways come and go with their networks.
        let now = unix_time();
        contents.gateways.retain(|_, leases| leases.iter().any(|lease| lease.is_active(now)));
        contents.gateways.insert(gateway.to_owned(), leases);
        contents.version = VERSION;
        let Some(path) = &self.path else { return Ok(()) };
        replace_file(path, &serde_json::to_vec(&*contents)?).map_err(|error| {
            io::Error::other(format!(
                "cannot write the lease file {path:?}: {error}; see that its folder is writable, and has room"
            ))
        })
    }
}
