/* Every thread calls a plug-in's function. Generated: THREADS, plugin::run, and the list PLUGIN_ARGUMENTS. */

/* Becomes whatever pointer the function declares. */
struct Pointer {
    u64 address;

    template <class Address> DEVICE explicit Pointer(Address given) : address(u64(given))
    {
    }
    template <class Element> DEVICE operator Element *() const
    {
        return (Element *)address;
    }
};

KERNEL __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments args)
{
    allow_next_kernel();
    await_last_kernel();
    plugin::run(PLUGIN_ARGUMENTS);
}
