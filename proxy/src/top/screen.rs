//! The terminal, while `rdmux top` has all of it.

use std::io::{self, Write};
use std::time::Duration;

use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{Print, Stylize};
use crossterm::terminal::{
    self, Clear, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen,
    LeaveAlternateScreen,
};
use crossterm::{execute, queue};

use super::frame::{FIXED_LINES, Frame};

/// Dropping it gives the terminal back as it was.
#[derive(Debug)]
pub(super) struct Screen(());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Input {
    Quit,
    Other,
}

impl Screen {
    pub(super) fn open() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self(());
        execute!(
            io::stdout(),
            EnterAlternateScreen,
            DisableLineWrap,
            Hide,
            MoveTo(0, 0),
            Print("Measuring. Press q to quit.")
        )?;
        Ok(screen)
    }

    pub(super) fn wait(&mut self, timeout: Duration) -> io::Result<Input> {
        let Some(Event::Key(key)) = event::poll(timeout)?.then(event::read).transpose()? else {
            return Ok(Input::Other);
        };
        Ok(match (key.code, key.modifiers) {
            (KeyCode::Char('q' | 'Q') | KeyCode::Esc, _)
            | (KeyCode::Char('c'), KeyModifiers::CONTROL) => Input::Quit,
            _ => Input::Other,
        })
    }

    pub(super) fn show(&mut self, frame: &Frame) -> io::Result<()> {
        let ((width, height), mut output) = (terminal::size()?, Vec::new());
        let mut is_heading = true;
        for (row, line) in
            (0..height).zip(frame.lines(usize::from(height).saturating_sub(FIXED_LINES)))
        {
            let line: String = line.chars().take(width.into()).collect();
            let text = if is_heading {
                line.as_str().bold()
            } else {
                line.as_str().stylize()
            };
            queue!(
                output,
                MoveTo(0, row),
                Clear(ClearType::CurrentLine),
                Print(text)
            )?;
            is_heading = line.is_empty();
        }
        queue!(output, Clear(ClearType::FromCursorDown))?;
        io::stdout().write_all(&output)?;
        io::stdout().flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // If the terminal has gone, there is nothing to restore.
        let _ = execute!(io::stdout(), Show, EnableLineWrap, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
