const RUN: u32 = 128u;

struct Scalars {
    count: u32,
    level: u32,
}

@group(0) @binding(0) var<storage, read> tables: array<u32>;
@group(0) @binding(1) var<storage, read> words: array<u32>;
@group(0) @binding(2) var<storage, read_write> folded: array<u32>;
@group(0) @binding(3) var<uniform> scalars: Scalars;

// Each thread folds RUN words into one by Horner's rule. The first run is the short one.
@compute @workgroup_size(64)
fn fold(@builtin(global_invocation_id) id: vec3<u32>) {
    let runs: u32 = (scalars.count + RUN - 1u) / RUN;
    if id.x < runs {
        let table: u32 = scalars.level * 1024u;
        let end: u32 = scalars.count - (runs - 1u - id.x) * RUN;
        var sum: u32 = 0u;
        for (var at: u32 = max(end, RUN) - RUN; at < end; at++) {
            sum = words[at] ^ tables[table + (sum & 255u)]
                ^ tables[table + 256u + ((sum >> 8u) & 255u)]
                ^ tables[table + 512u + ((sum >> 16u) & 255u)]
                ^ tables[table + 768u + (sum >> 24u)];
        }
        folded[id.x] = sum;
    }
}
