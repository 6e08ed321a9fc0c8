import css from '@eslint/css';
import js from '@eslint/js';
import html from '@html-eslint/eslint-plugin';
import globals from 'globals';

const correctness = ['no-duplicate-attrs', 'no-duplicate-id', 'no-inline-styles', 'no-obsolete-tags', 'require-button-type',
  'require-doctype', 'require-input-label', 'require-lang', 'require-title'];

export default [
  {files: ['**/*.js'], ...js.configs.recommended, languageOptions: {globals: globals.browser}},
  {files: ['tests/browser/*.js'], languageOptions: {globals: globals.node}},
  {
    // Names must stay text, so nothing may write markup.
    files: ['src/**/*.js'],
    rules: {'no-restricted-properties': ['error', ...['innerHTML', 'outerHTML', 'insertAdjacentHTML'].map((property) => ({property}))]},
  },
  {
    files: ['**/*.css'],
    language: 'css/css',
    plugins: {css},
    rules: {...css.configs.recommended.rules, 'css/use-baseline': ['error', {available: 'newly'}]},
  },
  {files: ['**/*.html'], language: 'html/html', plugins: {html}, rules: Object.fromEntries(correctness.map((rule) => [`html/${rule}`, 'error']))},
];
