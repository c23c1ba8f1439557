//! Draws latency against CPU for the steady 2 ms jobs.

use anyhow::{Result, ensure};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::Report;
use crate::workload::Workload;

const WORK: Workload = Workload::Steady2Ms;
const OURS: RGBColor = RGBColor(0, 102, 204);
const OTHERS: RGBColor = RGBColor(90, 90, 90);
const LINE: i32 = 15;

/// Refuses a run of these sections if it would give nothing to draw.
pub fn check<'a>(mut sections: impl Iterator<Item = &'a str>) -> Result<()> {
    let section = WORK.name();
    ensure!(cfg!(target_os = "linux"), "the plot needs CPU times, which only Linux gives");
    ensure!(sections.any(|name| name == section), "the plot needs the section {section:?}");
    Ok(())
}

pub fn draw(report: &Report) -> Result<String> {
    let section = WORK.name();
    let rows = report.rows.iter().filter(|row| row.section == section);
    let mut points: Vec<_> = rows
        .filter_map(|row| Some((row.waiter, (row.cpu?.median * 100.0, row.p50_us?.max(0.1)))))
        .collect();
    ensure!(!points.is_empty(), "no CPU time was measured, so there is nothing to plot");
    points.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
    let (top, left) =
        (points[0].1.1 * 4.0, points.iter().map(|point| point.1.0).fold(1.0, f64::min) * 0.7);

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (860, 520)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(
                format!("Waiting for {section} jobs on {} ({})", report.device, report.driver),
                ("sans-serif", 21),
            )
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(56)
            .build_cartesian_2d((left.max(0.01)..160.0).log_scale(), (0.07..top).log_scale())?;
        chart
            .configure_mesh()
            .light_line_style(WHITE)
            .bold_line_style(BLACK.mix(0.1))
            .label_style(("sans-serif", 15))
            .x_desc("host CPU, % of a core")
            .y_desc("median latency, µs")
            .x_label_formatter(&|x| x.to_string())
            .y_label_formatter(&|y| y.to_string())
            .draw()?;
        // Labels go down the page in the points' order, each moved just clear of those before it.
        let mut labels: Vec<(i32, i32)> = Vec::new();
        for (name, point) in points {
            let colour = if name.starts_with("wakeline") { OURS } else { OTHERS };
            let (x, y) = chart.backend_coord(&point);
            let (side, anchor) = if point.0 > 30.0 { (-1, HPos::Right) } else { (1, HPos::Left) };
            let near = labels.iter().filter(|label| (label.0 - x).abs() < 260);
            let line = near.map(|label| label.1 + LINE).fold(y - LINE, i32::max);
            let column = x + side * 90;
            labels.push((x, line));
            area.draw(&PathElement::new([(x, y), (column, line)], colour.mix(0.3)))?;
            area.draw(&Circle::new((x, y), 4, colour.filled()))?;
            let style =
                ("sans-serif", 16).into_font().color(&colour).pos(Pos::new(anchor, VPos::Center));
            area.draw(&Text::new(name, (column + side * 4, line), style))?;
        }
        area.present()?;
    }
    Ok(svg)
}
