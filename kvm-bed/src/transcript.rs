//! What a machine's steps and its kernel printed.

use std::fmt;

use anyhow::{Context, Result, ensure};

const COMPLAINTS: [&str; 6] = ["WARNING:", "BUG", "Oops", "Kernel panic", "general protection", "Busy inodes"];

struct StepOutput {
    name: String,
    output: String,
    /// `None` if the step never finished.
    status: Option<u8>,
}

/// The outcome of one boot. `Display` prints all of it.
pub struct Transcript {
    release: String,
    steps: Vec<StepOutput>,
    console: String,
    qemu_failure: Option<String>,
}

impl Transcript {
    pub(crate) fn new(
        release: &str,
        names: impl Iterator<Item = String>,
        output: &str,
        console: String,
        qemu_failure: Option<String>,
    ) -> Self {
        let mut sections = output.split("@@begin\n").skip(1);
        let steps = names
            .map(|name| {
                let section = sections.next().unwrap_or_default();
                let (output, status) = section.rsplit_once("\n@@end ").unwrap_or((section, ""));
                StepOutput {
                    name,
                    output: output.to_owned(),
                    status: status.lines().next().and_then(|n| n.parse().ok()),
                }
            })
            .collect();
        Transcript { release: release.to_owned(), steps, console, qemu_failure }
    }

    /// The exit status and output of a step that finished.
    pub fn finished(&self, name: &str) -> Result<(u8, &str)> {
        let step = self.steps.iter().find(|step| step.name == name).with_context(|| format!("no step {name:?}"))?;
        let status = step.status.with_context(|| format!("step {name:?} did not finish\n{self}"))?;
        Ok((status, &step.output))
    }

    /// The output of a step that succeeded.
    pub fn passed(&self, name: &str) -> Result<&str> {
        let (status, output) = self.finished(name)?;
        ensure!(status == 0, "on Linux {}, step {name:?} ended with {status}:\n{output}{}", self.release, self.console);
        Ok(output)
    }

    /// Fails if the kernel reported a warning or a bug, or did not power off.
    pub fn kernel_was_content(&self) -> Result<()> {
        ensure!(!COMPLAINTS.iter().any(|word| self.console.contains(word)), "the kernel complained\n{self}");
        ensure!(self.console.contains("Power down"), "the kernel did not power off\n{self}");
        Ok(())
    }
}

impl fmt::Display for Transcript {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for StepOutput { name, output, status } in &self.steps {
            match status {
                Some(status) => write!(f, "--- {name}: status {status}\n{output}")?,
                None => write!(f, "--- {name}: unfinished\n{output}")?,
            }
        }
        write!(f, "--- console of Linux {}\n{}", self.release, self.console)?;
        self.qemu_failure.iter().try_for_each(|failure| write!(f, "--- QEMU failed or ran out of time: {failure}"))
    }
}

#[test]
fn a_failed_step_an_unfinished_step_and_a_kernel_warning_are_errors() {
    let names = ["good", "bad", "hung", "unreached"].map(String::from).into_iter();
    let output = "@@begin\nfine\n@@end 0\n@@begin\n\n@@end 3\n@@begin\nwaiting";
    let transcript = Transcript::new("6", names, output, "WARNING: CPU: 0\nreboot: Power down\n".into(), None);
    assert_eq!(transcript.passed("good").unwrap(), "fine");
    assert!(transcript.passed("bad").is_err());
    assert!(transcript.finished("hung").is_err());
    assert!(transcript.finished("unreached").is_err());
    assert!(transcript.kernel_was_content().is_err());
}
