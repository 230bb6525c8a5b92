//! `vuswitch-guest status`.

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use comfy_table::{Table, presets};
use vuswitch_guest_abi::local::{AgentReply, ProgramRequest};

use crate::local_socket::LocalSocket;

pub fn run(is_json: bool) -> Result<()> {
    let agent = LocalSocket::to_agent().context("no agent answers; start `vuswitch-guest agent` as root")?;
    agent.send(&ProgramRequest::Status, &[])?;
    let (AgentReply::Status(switch), _) = agent.receive()? else {
        bail!("the agent is of another version; restart it")
    };
    let next_row = || if let Ok((AgentReply::Row(row), _)) = agent.receive() { Some(row) } else { None };
    let rows: Vec<_> = std::iter::from_fn(next_row).collect();
    let text = if is_json {
        serde_json::to_string_pretty(&serde_json::json!({ "switch": switch.as_ref().ok(), "connections": rows }))?
    } else {
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(["PID", "PROGRAM", "CONNECTION", "PATH", "WHY"]);
        for row in rows {
            let cells = [row.pid.to_string(), row.program, row.connection, row.path, row.reason];
            table.add_row(cells.map(|cell| cell.replace(char::is_control, "?")));
        }
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        let word = |is_on| if is_on { "on" } else { "off" };
        let port = switch.iter().map(|it| {
            format!(
                "This guest is {}, with lanes={} and rdma={}.\n\n",
                it.address,
                word(it.has_lanes),
                word(it.has_rdma)
            )
        });
        port.collect::<String>() + &table.trim_fmt()
    };
    // Whoever reads this may have seen enough.
    let _ = writeln!(io::stdout(), "{text}");
    switch.map(drop).map_err(anyhow::Error::msg).context("the agent does not reach the switch")
}
