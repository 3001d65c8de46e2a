//! The result of one check.

use serde::Serialize;

/// What a check found, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// Which check it was. Scripts may rely on it.
    pub check: &'static str,
    /// How it went.
    pub level: Level,
    /// What was seen.
    pub message: String,
    /// What puts it right.
    pub cure: Option<String>,
}

/// How a check went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// It does not apply to this host or these settings.
    Skipped,
    /// Nothing needs doing.
    Ok,
    /// It works, but not well or not safely.
    Warning,
    /// It does not work.
    Failure,
}

impl Finding {
    /// A check that passed.
    pub fn ok(check: &'static str, message: impl Into<String>) -> Self {
        Self {
            check,
            level: Level::Ok,
            message: message.into(),
            cure: None,
        }
    }

    /// A check that was left out, and why.
    pub fn skipped(check: &'static str, message: impl Into<String>) -> Self {
        Self {
            level: Level::Skipped,
            ..Self::ok(check, message)
        }
    }

    /// Makes it a warning.
    pub fn warn(self, cure: impl Into<String>) -> Self {
        self.with(Level::Warning, cure.into())
    }

    /// Makes it a failure.
    pub fn fail(self, cure: impl Into<String>) -> Self {
        self.with(Level::Failure, cure.into())
    }

    fn with(self, level: Level, cure: String) -> Self {
        let cure = Some(cure);
        Self {
            level,
            cure,
            ..self
        }
    }
}
