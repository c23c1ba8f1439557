//! A stream's ended batches, as a counter.

use std::collections::VecDeque;

use super::batch::Batch;
use crate::common::fault::Fault;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Batches {
    /// In the order of their numbers, which have no gaps.
    pub batches: VecDeque<Box<Batch>>,
    /// How many at the front have finished. They wait there for reuse, which keeps their recycling
    /// off the path from a completion to its waiter.
    spent: usize,
    /// The number of the last that the driver has. Those after it are parked.
    pub submitted: u64,
    /// Whether the driver's queue has turned a parked batch away. Being parked does not tell that, as every
    /// batch is parked for a moment before it is submitted.
    pub lacks_room: bool,
    pub reached: u64,
    pub fault: Fault,
}

impl Batches {
    pub fn unfinished(&self) -> usize {
        self.batches.len() - self.spent
    }

    fn parked(&self) -> usize {
        self.batches.back().map_or(0, |last| (last.number - self.submitted) as usize)
    }

    pub fn first_parked(&self) -> Option<&Batch> {
        self.batches.get(self.batches.len() - self.parked()).map(|batch| &**batch)
    }

    pub fn take_parked(&mut self) -> VecDeque<Box<Batch>> {
        self.batches.split_off(self.batches.len() - self.parked())
    }

    /// The counter once all has run.
    pub fn last(&self) -> u64 {
        self.batches.back().map_or(0, |batch| batch.value).max(self.reached)
    }

    /// Lets the batches so far stand for all up to `value`.
    pub fn extend_to(&mut self, value: u64) {
        let unfinished = self.unfinished() > 0;
        match self.batches.back_mut() {
            Some(last) if unfinished => last.value = value,
            _ => self.reached = value,
        }
    }

    /// The number of the batch that stands for `value`, unless that has been reached.
    pub fn number_of(&self, value: u64) -> Option<u64> {
        let place = self.batches.partition_point(|batch| batch.value < value);
        self.batches.get(place).filter(|_| self.reached < value).map(|batch| batch.number)
    }

    /// Moves past the batches up to `number`, which have been signalled.
    #[inline]
    pub fn advance(&mut self, number: u64) -> Result<()> {
        while let Some(batch) = self.batches.get_mut(self.spent).filter(|it| it.number <= number) {
            if !batch.has_run() {
                let why = "work was signalled but not run, as when the device is reset";
                return Err(Error::new(ErrorKind::DeviceLost, why));
            }
            batch.deliver_times();
            (self.reached, self.spent) = (batch.value, self.spent + 1);
        }
        Ok(())
    }

    pub fn take_spent(&mut self) -> Option<Box<Batch>> {
        self.spent = self.spent.checked_sub(1)?;
        self.batches.pop_front()
    }
}
