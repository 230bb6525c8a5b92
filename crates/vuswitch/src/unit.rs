//! Where the systemd unit lets the switch make sockets.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use vuswitch_port_runtime::SocketError;

/// The link that enables the service.
const ENABLED_UNIT: &str = "/etc/systemd/system/multi-user.target.wants/vuswitch.service";
const DROP_IN_FOLDERS: [&str; 2] = ["/etc/systemd/system/vuswitch.service.d", "/run/systemd/system/vuswitch.service.d"];

/// The folder that systemd made for this process, if it runs as a service.
pub fn runtime_folder() -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("RUNTIME_DIRECTORY")?).next()
}

fn remedy(socket: &Path, runtime_folder: &Path) -> String {
    let suggestion = runtime_folder.join(socket.file_name().unwrap_or_default());
    format!(
        "the service cannot make the socket {socket:?}; use {suggestion:?}, or let its user write to that folder and \
         add it to ReadWritePaths= with `systemctl edit vuswitch`"
    )
}

/// In a service, a folder is closed by the unit, whatever its permissions say.
pub fn explain(error: anyhow::Error) -> anyhow::Error {
    let Some(folder) = runtime_folder() else { return error };
    let is_closed = |kind| matches!(kind, ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied);
    let refusal = error.downcast_ref::<crate::api::Error>();
    match refusal.map_or(error.downcast_ref(), |refusal| refusal.cause().downcast_ref()) {
        Some(SocketError::Create(path, cause)) if is_closed(cause.kind()) && !path.starts_with(&folder) => {
            let contexts = error.chain().take_while(|it| !it.is::<SocketError>() && !it.is::<crate::api::Error>());
            let port = refusal.and_then(|it| it.port()).map(|port| format!("port {port}"));
            let contexts = contexts.map(ToString::to_string).chain(port);
            anyhow!("{}{}", contexts.map(|it| format!("{it}: ")).collect::<String>(), remedy(path, &folder))
        }
        _ => error,
    }
}

/// What the service may write to, as its files say. It lets `vuswitch check` speak for the service.
pub struct WritableFolders {
    runtime_folder: PathBuf,
    all: Vec<PathBuf>,
}

impl WritableFolders {
    /// `None` unless the service is enabled, runs with this config file, and may write only to listed folders.
    pub fn for_config(config: &Path) -> Option<Self> {
        // The service itself finds out by trying, which is exact.
        if runtime_folder().is_some() {
            return None;
        }
        let mut text = fs::read_to_string(ENABLED_UNIT).ok()?;
        let drop_ins = DROP_IN_FOLDERS.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
        let mut drop_ins: Vec<_> = drop_ins.filter(|it| it.path().extension() == Some("conf".as_ref())).collect();
        drop_ins.sort_by_key(fs::DirEntry::file_name);
        text.extend(drop_ins.iter().filter_map(|it| fs::read_to_string(it.path()).ok()).map(|it| format!("\n{it}")));

        let command = words(&text, "ExecStart");
        let its_config = command.windows(2).rfind(|pair| pair[0] == "--config")?.last()?;
        let is_strict = words(&text, "ProtectSystem").last().is_some_and(|it| it == "strict");
        if !is_strict || fs::canonicalize(its_config).ok()? != fs::canonicalize(config).ok()? {
            return None;
        }
        let keys =
            [("RuntimeDirectory", "/run"), ("StateDirectory", "/var/lib"), ("ReadWritePaths", "/"), ("BindPaths", "/")];
        let mut all = Vec::new();
        for (key, base) in keys {
            let listed = words(&text, key);
            let names = listed.iter().flat_map(|word| word.trim_start_matches(['-', '+']).split(':'));
            all.extend(names.map(|name| resolve(&Path::new(base).join(name))));
        }
        let runtime_folder = all.first()?.clone();
        all.push("/dev/shm".into());
        Some(Self { runtime_folder, all })
    }

    pub fn check(&self, socket: &Path) -> Result<()> {
        let resolved = resolve(socket);
        ensure!(self.all.iter().any(|folder| resolved.starts_with(folder)), remedy(socket, &self.runtime_folder));
        Ok(())
    }
}

/// The words of every line that sets `key`.
fn words(unit: &str, key: &str) -> Vec<String> {
    let unit = unit.replace("\\\n", " ");
    let values = unit.lines().filter_map(|line| line.split_once('=')).filter(|(name, _)| name.trim() == key);
    values.filter_map(|(_, value)| shlex::split(value)).flatten().collect()
}

/// Follows the links in the part of `path` that exists.
fn resolve(path: &Path) -> PathBuf {
    let resolve_at = |start: &Path| Some(fs::canonicalize(start).ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve_at).unwrap_or_else(|| path.to_owned())
}
