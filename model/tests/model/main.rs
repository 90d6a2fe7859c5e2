mod checks;
mod estimates;
mod folders;
mod offline;
mod properties;
mod zoo;
