//! The audit log: a line of JSON for each request, and the report that is made from it.

mod line;
mod report;
mod writer;

pub use self::line::{AuditAction, AuditAttempt, AuditLine, VERSION, redacted};
pub use self::report::ReportBuilder;
pub use self::writer::{AuditLog, AuditLogError};
