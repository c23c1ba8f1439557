//! An item, from its start until its work has ended.

use std::pin::Pin;

use super::depth::{Depth, Ticket};
use crate::{Event, Stream};

pub(super) struct Item<F, T> {
    pub lane: usize,
    /// `None` once it has its result. An error is given ahead of the work's end.
    pub ticket: Option<Ticket>,
    pub stage: ItemStage<F, T>,
    pub loan: Loan,
}

pub(super) enum ItemStage<F, T> {
    Running(Pin<Box<Option<F>>>),
    /// Its future has ended, with this value unless it failed, but has left work on the lane.
    Draining(Option<T>),
}

/// Which work on the lane's stream the item answers for.
pub(super) enum Loan {
    /// All of it. With the stream's traffic when that was last counted.
    Open(Stream, usize),
    /// That up to here.
    Closed(Box<Event>),
    Nothing,
}

impl<F, T> Item<F, T> {
    /// Adds what the stream has been asked to copy since the last call.
    pub fn weigh<R>(&mut self, depth: &mut Depth<R>) {
        if let (Loan::Open(stream, counted), Some(ticket)) = (&mut self.loan, &mut self.ticket) {
            let before = std::mem::replace(counted, stream.traffic());
            depth.weigh(ticket, counted.wrapping_sub(before));
        }
    }

    /// Later work on the stream is not the item's.
    pub fn close_loan<R>(&mut self, depth: &mut Depth<R>) {
        self.weigh(depth);
        if let Loan::Open(stream, _) = &self.loan {
            self.loan = stream.unfinished().map(Box::new).map_or(Loan::Nothing, Loan::Closed);
        }
    }

    pub fn give<R>(&mut self, depth: &mut Depth<R>, result: R) {
        if let Some(ticket) = self.ticket.take() {
            depth.finish(ticket, result);
        }
    }
}
