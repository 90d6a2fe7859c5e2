//! Sizes as people write them.

const GIB: f64 = (1u64 << 30) as f64;

/// Reads one GPU's memory in bytes. Makers say "GB" for GiB, so every unit is binary, and a bare
/// number is GiB.
pub fn parse_memory(text: &str) -> Result<u64, String> {
    let wrong = || format!("{text:?} is not a GPU's memory; write it as 80G or 81559M");
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
    let (number, unit) = lower.split_at(digits);
    let unit = match unit.trim_start() {
        "m" | "mb" | "mib" => GIB / 1024.0,
        "" | "g" | "gb" | "gib" => GIB,
        "t" | "tb" | "tib" => GIB * 1024.0,
        _ => return Err(wrong()),
    };
    let bytes = number.parse::<f64>().map_err(|_| wrong())? * unit;
    // The top catches a bare count of MiB or bytes, which would make every model fit.
    if !(GIB / 1024.0..=4096.0 * GIB).contains(&bytes) {
        return Err(wrong());
    }
    Ok(bytes as u64)
}

/// Weights in decimal units, as model cards give them, to about two figures.
pub fn weights_text(bytes: f64) -> String {
    match bytes / 1e9 {
        gb if gb >= 200.0 => format!("{:.0} GB", (gb / 10.0).round() * 10.0),
        gb if gb >= 10.0 => format!("{gb:.0} GB"),
        gb if gb >= 1.0 => format!("{gb:.1} GB"),
        gb => format!("{:.0} MB", gb * 1e3),
    }
}

/// A GPU's memory as its maker names it.
pub fn gpu_text(bytes: u64) -> String {
    match bytes as f64 / GIB {
        gib if gib >= 1.0 => format!("{gib:.0} GB"),
        gib => format!("{:.0} MB", gib * 1024.0),
    }
}

/// "1 GPU of 80 GB", "16 GPUs of 80 GB".
pub fn gpus_text(count: u64, bytes: u64) -> String {
    format!("{count} GPU{} of {}", if count == 1 { "" } else { "s" }, gpu_text(bytes))
}
