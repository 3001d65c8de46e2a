//! What a device must do and must refuse, through the C interface. `lab/test card` runs these on the software
//! card, and `lab/test verbs` runs all but `card_only` on Soft-RoCE, so that the card cannot drift.

#![cfg(feature = "verbs")]
#![allow(unsafe_code)]

mod any_device;
mod card_only;
mod cm;
mod end;
mod processes;
