//! The headline figures as an SVG of bars.

use crate::HEADLINE;
use crate::contender::Contender;
use crate::report::{self, Results, TARGETS, number};

const PANEL: (usize, usize) = (400, 160);
const LABEL_WIDTH: usize = 165;
const LONGEST_BAR: f64 = 175.0;

pub fn draw(results: &Results) -> String {
    let (width, height) = (2 * PANEL.0, 2 * PANEL.1 + 44);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='12' fill='#24292f'>\n\
         <rect width='{width}' height='{height}' fill='#fff'/>\n\
         <text x='12' y='24' font-size='15' font-weight='bold'>{} of five endpoints; shorter is better</text>\n",
        report::services(HEADLINE)
    );
    for (panel, (measure, _)) in TARGETS.iter().take(4).enumerate() {
        let (left, top) = (panel % 2 * PANEL.0, 56 + panel / 2 * PANEL.1);
        let values: Vec<_> = (0..Contender::ALL.len())
            .map(|contender| results.headline(contender, measure))
            .collect();
        let largest = values.iter().flatten().copied().fold(f64::EPSILON, f64::max);
        svg += &format!("<text x='{}' y='{top}' font-weight='bold'>{measure}</text>\n", left + 12);
        for (row, (contender, value)) in Contender::ALL.iter().zip(values).enumerate() {
            let (x, y) = (left + LABEL_WIDTH + 8, top + 10 + row * 20);
            let length = (value.unwrap_or(0.0) / largest * LONGEST_BAR).ceil() as usize;
            let colour = if contender.is_ours() { "#1a7f37" } else { "#8c959f" };
            svg += &format!(
                "<text x='{}' y='{baseline}' text-anchor='end'>{}</text>\
                 <rect x='{x}' y='{y}' width='{length}' height='15' fill='{colour}'/>\
                 <text x='{}' y='{baseline}'>{}</text>\n",
                x - 6,
                contender.name,
                x + length + 5,
                value.map_or("no result".into(), number),
                baseline = y + 12,
            );
        }
    }
    svg + "</svg>\n"
}
