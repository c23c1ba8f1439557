//! What the CPU device's queue and launches use of the rest of it.

pub struct Cores {
    pub workers: crate::workers::Workers,
    pub count: usize,
    pub helpers: crate::sync::AtomicUsize,
}

pub mod kernel {
    pub type Body = Box<dyn Fn(&CpuBlock, &CpuArgs) + Send + Sync>;

    pub struct Closure {
        pub name: String,
        pub body: Body,
    }

    #[derive(Clone, Copy)]
    pub struct CpuBlock {
        pub index: [usize; 3],
        pub blocks: [usize; 3],
        pub size: [usize; 3],
        pub shared: usize,
    }

    pub struct CpuArgs;

    impl CpuArgs {
        pub fn new(_: &[crate::backend::Argument]) -> Self {
            Self
        }
    }
}

pub mod memory {
    #[derive(Clone, Copy)]
    pub struct Bytes;

    impl From<&crate::backend::Region> for Bytes {
        fn from(_: &crate::backend::Region) -> Self {
            Self
        }
    }

    pub unsafe fn copy(_: (Bytes, usize), _: (Bytes, usize), _: usize, _: usize) {}

    pub unsafe fn fill(_: Bytes, _: &[u8]) {}
}
