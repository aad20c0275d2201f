// Preact and htm, which index.html loads as globals.
export const { Fragment, render } = preact;
export const { useEffect, useErrorBoundary, useId, useLayoutEffect, useRef, useState } = preactHooks;
export const html = htm.bind(preact.h);
