//! The ring against itself and against a model of Valkey, on a simulated wire.

mod rules;
mod simulation;
mod valkey;
