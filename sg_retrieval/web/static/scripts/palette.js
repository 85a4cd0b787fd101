// Each object's color. The server supplies the palette, so that saved drawings use the same colors.

let palette = [];

export function setPalette(colors) {
  palette = colors;
}

export function getColorStyle(objectIndex) {
  const [fillColor, textColor] = palette[objectIndex % palette.length];
  return { "--fill": fillColor, "--fill-text": textColor };
}
