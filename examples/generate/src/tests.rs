//! What no client can bring about at will: pages that change hands while the driver still has work on them.

use std::sync::{Mutex, mpsc};

use wakeline::{Device, Grid, Source, block_on};

use crate::config::Config;
use crate::kernels::PAGE;
use crate::model::Model;
use crate::network::Network;
use crate::pool::{Pool, PoolSize};
use crate::sequence::Sequence;
use crate::weights::Weights;

#[test]
fn a_page_is_healed_and_handed_on_after_the_cancelled_work_that_still_runs() -> anyhow::Result<()> {
    block_on(async {
        let device = Device::open("cpu")?;
        let config = br#"{"model_type": "gpt2", "vocab_size": 99, "n_embd": 48, "n_layer": 1}"#;
        let config = Config::parse(config)?;
        let size = PoolSize::new(&config, device.info(), 1)?;
        let network = Network::load(&device, config, Weights::Seeded, PAGE as u32).await?;
        let model = Model::new(device.clone(), network, size).await?;
        let pool = Pool::new(&device, size).await?;
        let (open, closed) = mpsc::channel::<()>();
        let closed = Mutex::new(closed);
        let gate = Source::new().cpu("gate", move |_, _| _ = closed.lock().unwrap().recv());
        let gate = device.build(gate).await?.kernel("gate")?;

        // The driver has the gate and one step behind it. The cancel skips the next, which poisons the page.
        let mut gone = Sequence::new(&model, device.stream()?, pool.lend(1).await).await?;
        gone.step(1)?.await?;
        gone.stream.run_ahead(2);
        // SAFETY: the kernel takes no arguments.
        unsafe { gone.stream.launch(&gate, Grid::new(1, 1), ()) }?;
        drop((gone.step(2)?, gone.step(3)?));
        gone.stream.cancel();
        assert_eq!(gone.stream.pending_ops(), 2);
        drop(gone);

        let mut next = Sequence::new(&model, device.stream()?, pool.lend(1).await).await?;
        next.read(4).await?;
        let token = next.step(5)?;
        // Other sequences do much more meanwhile, which gives `next` every chance to run too early.
        let mut expected = Vec::new();
        for _ in 0..20 {
            expected = Sequence::alone(&model, &[4]).await?.step(5)?.await?;
        }
        assert!(!next.stream.is_complete()?, "it did not wait for the page's last borrower");
        drop(open);
        assert_eq!(token.await?, expected);
        Ok(())
    })
}
